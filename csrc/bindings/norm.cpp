// Operators for norms and rotary embeddings, apart from any product.
#include "bindings/options.h"
#include "torch_backend.h"

namespace te::bindings {
namespace {

using backend::Tensor;
using backend::Tokens;

// Outputs are contiguous, so none of them is a copy.
te_status normalize(const te_context *context, Tokens out, Tensor moments, Tokens x, Tokens residual,
                    Tensor gain, Tensor shift, int64_t kind, double epsilon, double gain_offset) {
  return te_normalize(context, {norm_of(kind, gain, shift, epsilon, gain_offset), x.rows(), residual.rows(),
                                out.rows(), moments});
}

te_status normalize_gradient(const te_context *context, Tokens dx, Tensor d_gain, Tensor d_shift, Tokens dy,
                             Tokens x, Tensor moments, Tensor gain, int64_t kind, double gain_offset) {
  return te_normalize_gradient(context, {norm_of(kind, gain, {}, 0, gain_offset),
                                         x.rows(),
                                         moments,
                                         dy.rows(),
                                         {},
                                         dx.rows(),
                                         {d_gain, d_shift}});
}

// Forward's input, or its gradient. With `channels` it is [..., heads * channels].
te_tensor unrotated(Tokens tokens, int64_t channels) {
  if (channels <= 0) return tokens.heads();
  const te_tensor rows = tokens.rows();
  return {rows.data,
          rows.dtype,
          {rows.shape[1], rows.shape[2] / channels, channels},
          {rows.stride[1], rows.stride[2] * channels, rows.stride[2]}};
}

// Forward's result, or its gradient. With `channels` its heads come first.
te_tensor rotated(Tokens tokens, int64_t channels) {
  return channels <= 0 ? tokens.heads() : tokens.heads_first();
}

te_status rotate(const te_context *context, Tensor cos, Tensor sin, bool interleaved, int64_t channels,
                 bool backward, Tokens q_out, Tensor q_d_gain, Tensor q_d_shift, Tokens q, Tokens q_x,
                 Tensor q_gain, Tensor q_shift, int64_t q_kind, double q_epsilon, double q_offset,
                 Tokens k_out, Tensor k_d_gain, Tensor k_d_shift, Tokens k, Tokens k_x, Tensor k_gain,
                 Tensor k_shift, int64_t k_kind, double k_epsilon, double k_offset) {
  const auto input = backward ? rotated : unrotated;
  const auto output = backward ? unrotated : rotated;
  const te_heads queries{input(q, channels),
                         output(q_out, channels),
                         norm_of(q_kind, q_gain, q_shift, q_epsilon, q_offset),
                         unrotated(q_x, channels),
                         {q_d_gain, q_d_shift}};
  const te_heads keys{input(k, channels),
                      output(k_out, channels),
                      norm_of(k_kind, k_gain, k_shift, k_epsilon, k_offset),
                      unrotated(k_x, channels),
                      {k_d_gain, k_d_shift}};
  return te_rotate(context, {{queries, keys}, cos, sin, interleaved, backward});
}

}  // namespace

TE_OPERATORS(registry) {
  registry.add<normalize>("normalize",
                          "Tensor(a!)? out, Tensor(b!)? moments, Tensor? x, Tensor? residual, Tensor? gain, "
                          "Tensor? shift, int kind, float epsilon, float gain_offset");
  registry.add<normalize_gradient>(
      "normalize_gradient",
      "Tensor(a!)? dx, Tensor(b!)? d_gain, Tensor(c!)? d_shift, Tensor? dy, Tensor? x, "
      "Tensor? moments, Tensor? gain, int kind, float gain_offset");
  registry.add<rotate>(
      "rotate",
      "Tensor? cos, Tensor? sin, bool interleaved, int channels, bool backward, "
      "Tensor(a!)? q_out, Tensor(b!)? q_d_gain, Tensor(c!)? q_d_shift, Tensor? q, Tensor? q_x, "
      "Tensor? q_gain, Tensor? q_shift, int q_kind, float q_epsilon, float q_offset, "
      "Tensor(d!)? k_out, Tensor(e!)? k_d_gain, Tensor(f!)? k_d_shift, Tensor? k, Tensor? k_x, "
      "Tensor? k_gain, Tensor? k_shift, int k_kind, float k_epsilon, float k_offset");
}

}  // namespace te::bindings
