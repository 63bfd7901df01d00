// The operator for attention within sequences.
#include "cuda/attention/attention.h"

#include "torch_backend.h"

namespace te::bindings {
namespace {

using backend::Tensor;

te_status attend(const te_context *context, Tensor q, Tensor k, Tensor v, Tensor out, Tensor logsumexp,
                 Tensor d_out, Tensor dq, Tensor dk, Tensor dv, Tensor starts, int64_t longest,
                 int64_t window, bool is_causal, double scale) {
  TE_REQUIRE(context->backend != te_cpu_backend(), "cuDNN's attention takes CUDA tensors");
  [[maybe_unused]] const te_attention attention{{q, k, v, out, logsumexp, d_out, dq, dk, dv},
                                                starts,
                                                longest,
                                                window,
                                                static_cast<float>(scale),
                                                is_causal};
#if TE_WITH_CUDA
  const te_status status = te_cuda_attend(context, &attention);
  if (status.code == TE_UNSUPPORTED) throw std::runtime_error(std::string("[unsupported] ") + status.message);
  return status;
#else
  return te_ok();  // The facade has refused a CUDA tensor.
#endif
}

}  // namespace

TE_OPERATORS(registry) {
  registry.add<attend>(
      "attend",
      "Tensor? q, Tensor? k, Tensor? v, Tensor(a!)? out, Tensor(b!)? logsumexp, Tensor? d_out, "
      "Tensor(c!)? dq, Tensor(d!)? dk, Tensor(e!)? dv, Tensor? starts, int longest, int window, "
      "bool is_causal, float scale");
}

}  // namespace te::bindings
