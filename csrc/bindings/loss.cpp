// Operators for the output head and its loss.
#include "core/plan/loss.h"
#include "bindings/options.h"
#include "torch_backend.h"

namespace te::bindings {
namespace {

using backend::Host;
using backend::Integers;
using backend::Tensor;
using backend::Tokens;

// Outputs are contiguous, so none of them is a copy. The options are the logits' type and the six casts.
te_status loss_forward(const Host *host, Tensor out, Tokens dx, Tensor dw, Tensor db, Tensor dz_t,
                       Tensor dz_scale, Tensor x_t, Tensor x_scale, Tokens x, Tensor weight, Tensor bias,
                       Tensor target, Tensor upstream, double scale, double softcap, double smoothing,
                       int64_t ignore_index, int64_t reduction, int64_t chunk_tokens, Integers options,
                       bool fast, int64_t engine) {
  const te_loss_form form{static_cast<float>(scale), static_cast<float>(softcap),
                          static_cast<float>(smoothing), ignore_index};
  const te_wgrad_operands deferred{{dz_t, dz_scale, {}}, {x_t, x_scale, {}}};
  return te_forward_loss(&host->context, host->allocator,
                         {x.rows(), weight, bias, target, upstream, form, chunk_tokens, out, dx.rows(), dw,
                          db, deferred, config_of(fast, engine), recipe_of(options, 1),
                          static_cast<te_reduction>(reduction), static_cast<te_dtype>(options.at(0))});
}

te_status loss_backward(const te_context *context, Tokens out, Tokens gradient, Tensor upstream,
                        bool accumulate) {
  return te_backward_loss(context, gradient.rows(), upstream, out.rows(), accumulate);
}

te_status loss_backward_wgrad(const Host *host, Tensor dw, Tensor dz_t, Tensor dz_scale, Tensor x_t,
                              Tensor x_scale, Tensor upstream, bool accumulate, int64_t engine) {
  te_gemm_config config = config_of(false, engine);
  config.accumulate = accumulate;
  return te_backward_deferred(&host->context, host->allocator, {{dz_t, dz_scale, {}}, {x_t, x_scale, {}}},
                              upstream, dw, config);
}

te_status embedding_backward(const te_context *context, Tensor out, Tokens dy, Tensor ids, Tensor tokens,
                             int64_t padding) {
  return te_backward_embedding(context, {dy.rows(), ids, tokens, padding, out});
}

}  // namespace

TE_OPERATORS(registry) {
  registry.add<loss_forward>(
      "loss_forward",
      "Tensor(a!)? out, Tensor(b!)? dx, Tensor(c!)? dw, Tensor(d!)? db, Tensor(e!)? dz_t, "
      "Tensor(f!)? dz_scale, Tensor(g!)? x_t, Tensor(h!)? x_scale, Tensor? x, Tensor? weight, "
      "Tensor? bias, Tensor? target, Tensor? upstream, float scale, float softcap, float smoothing, "
      "int ignore_index, int reduction, SymInt chunk_tokens, int[] options, bool fast_accumulation, "
      "int engine");
  registry.add<loss_backward>("loss_backward",
                              "Tensor(a!)? out, Tensor? gradient, Tensor? upstream, bool accumulate=False");
  registry.add<loss_backward_wgrad>(
      "loss_backward_wgrad",
      "Tensor(a!)? dw, Tensor? dz_t, Tensor? dz_scale, Tensor? x_t, Tensor? x_scale, Tensor? upstream, "
      "bool accumulate, int engine");
  registry.add<embedding_backward>("embedding_backward",
                                   "Tensor(a!)? out, Tensor? dy, Tensor? ids, Tensor? tokens, int padding");
}

}  // namespace te::bindings
