// The operator for attention within sequences.
#include "cuda/attention/attention.h"

#include "torch_backend.h"

namespace te::bindings {
namespace {

using backend::Host;
using backend::Layout;
using backend::Shape;
using backend::Tensors;
using backend::Tokens;

constexpr size_t kHeadsFirstAxes = 4;

// [tokens, heads, head_dim], from [B, heads, S, head_dim] or [B, S, heads * head_dim].
te_tensor view_of(const Tokens &tensor, int64_t head_dim) {
  if (tensor.shape().axes == kHeadsFirstAxes) return tensor.heads_first();
  const te_tensor rows = tensor.rows();
  if (rows.shape[2] % head_dim != 0) throw std::invalid_argument("a row must hold whole heads");
  return {rows.data,
          rows.dtype,
          {rows.shape[1], rows.shape[2] / head_dim, head_dim},
          {rows.stride[1], head_dim * rows.stride[2], rows.stride[2]}};
}

// A gradient has the form of its input. The output has its heads merged.
Layout layout_of(Tensors tensors, int port, const te_tensor &view) {
  if (port == TE_LOGSUMEXP) return backend::contiguous({view.shape, view.shape + 3});
  const Shape like = tensors.at(port == TE_OUT ? TE_Q : port - TE_DQ).shape();
  backend::Sizes sizes(like.sizes, like.sizes + like.axes);
  if (like.axes != kHeadsFirstAxes) return backend::contiguous(std::move(sizes));
  if (port != TE_OUT) return backend::heads_first(std::move(sizes));
  return backend::contiguous({sizes[0], sizes[2], sizes[1] * sizes[3]});
}

// `tensors` are the first of te_attention's, as far as v or for backward as far as d_out, and then `starts`.
// The results are the output and the logsumexp, or the three gradients.
te_status attend(const Host *host, Tensors tensors, int64_t head_dim, int64_t longest, int64_t window,
                 bool is_causal, double scale) {
  const int given = static_cast<int>(tensors.size()) - 1;
  TE_REQUIRE((given == TE_OUT || given == TE_DQ) && head_dim > 0,
             "attention takes 4 or 7 tensors, and a positive head_dim");
  TE_REQUIRE(host->context.backend != te_cpu_backend(), "cuDNN's attention takes CUDA tensors");
  te_attention attention{{},     tensors.back().matrices(), longest,
                         window, static_cast<float>(scale), is_causal};
  for (int port = 0; port < given; port++)
    attention.tensors[port] =
        port == TE_LOGSUMEXP ? tensors[port].matrices() : view_of(tensors[port], head_dim);
  host->lay_out_results([&](te_slot port, const te_tensor &view) { return layout_of(tensors, port, view); });
#if TE_WITH_CUDA
  const te_status status = te_cuda_attend(&host->context, host->allocator, attention);
  if (status.code == TE_UNSUPPORTED) throw std::runtime_error(std::string("[unsupported] ") + status.message);
  return status;
#else
  return te_ok();  // The facade has refused a CUDA tensor.
#endif
}

}  // namespace

TE_OPERATORS(registry) {
  registry.add<attend, true>(
      "attend", "Tensor[] tensors, int head_dim, int longest, int window, bool is_causal, float scale");
}

}  // namespace te::bindings
