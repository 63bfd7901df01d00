// Operators for a whole dense layer.
#include "bindings/formats.h"

namespace te::bindings {
namespace {

// A cast in one integer, since each argument costs host time: a byte each for the element type, the scale
// kind, and the block's rows and columns.
te_cast cast_of(int64_t packed) {
  const auto byte = [packed](int index) { return packed >> 8 * index & 0xff; };
  return {static_cast<te_dtype>(byte(0)), format_of(byte(2), byte(3), byte(1))};
}

te_gemm_config config_of(bool fast_accumulation, int64_t engine) {
  return {sizeof(te_gemm_config), fast_accumulation, false, static_cast<te_engine>(engine)};
}

te_status linear_forward(const te_context *context, Tensor x, Tensor weight, Tensor bias, Tensor y,
                         Tensor x_t, Tensor x_t_scale, Tensor weight_amax, Tensor x_amax, Tensor history,
                         int64_t input_cast, int64_t weight_cast, bool fast_accumulation, int64_t engine) {
  const te_linear_forward_args args{sizeof args,
                                    cast_of(input_cast),
                                    cast_of(weight_cast),
                                    x,
                                    weight,
                                    bias,
                                    y,
                                    {x_t, scale_of(x_t_scale), weight_amax, x_amax},
                                    history};
  const te_gemm_config config = config_of(fast_accumulation, engine);
  return te_linear_forward(context, &args, &config);
}

te_status linear_backward(const te_context *context, Tensor dy, Tensor weight, Tensor x_t, Tensor x_t_scale,
                          Tensor weight_amax, Tensor x_amax, Tensor history, Tensor dx, Tensor dw, Tensor db,
                          int64_t input_cast, int64_t weight_cast, int64_t gradient_cast, int64_t margin,
                          bool most_recent, bool fast_accumulation, int64_t engine) {
  const te_linear_backward_args args{sizeof args,
                                     cast_of(weight_cast),
                                     cast_of(gradient_cast),
                                     cast_of(input_cast).format,
                                     dy,
                                     weight,
                                     {x_t, scale_of(x_t_scale), weight_amax, x_amax},
                                     dx,
                                     dw,
                                     db,
                                     history,
                                     static_cast<int>(margin),
                                     most_recent};
  const te_gemm_config config = config_of(fast_accumulation, engine);
  return te_linear_backward(context, &args, &config);
}

}  // namespace

TE_OPERATORS(registry) {
  registry.add<linear_forward>(
      "linear_forward",
      "Tensor? x, Tensor? weight, Tensor? bias, Tensor(a!)? y, Tensor(b!)? x_t, Tensor(c!)? x_t_scale, "
      "Tensor(d!)? weight_amax, Tensor(e!)? x_amax, Tensor? history, int input_cast, int weight_cast, "
      "bool fast_accumulation, int engine");
  registry.add<linear_backward>(
      "linear_backward",
      "Tensor? dy, Tensor? weight, Tensor? x_t, Tensor? x_t_scale, Tensor? weight_amax, Tensor? x_amax, "
      "Tensor(a!)? history, Tensor(b!)? dx, Tensor(c!)? dw, Tensor(d!)? db, int input_cast, int weight_cast, "
      "int gradient_cast, int margin, bool most_recent, bool fast_accumulation, int engine");
}

}  // namespace te::bindings
