// Operators for quantizing and dequantizing.
#include "bindings/formats.h"

namespace te::bindings {
namespace {

te_quantize_args plain_args(Tensor input, te_format format, Tensor data, Tensor scale, Tensor data_t,
                            Tensor scale_t, Tensor column_sums) {
  te_quantize_args args{};
  args.size = sizeof args;
  args.input = input;
  args.format = format;
  args.data = data;
  args.scale = scale_of(scale);
  args.data_t = data_t;
  args.scale_t = scale_of(scale_t);
  args.column_sums = column_sums;
  return args;
}

te_status quantize(const te_context *context, Tensor input, int64_t block_rows, int64_t block_columns,
                   int64_t scale_kind, Tensor data, Tensor scale, Tensor data_t, Tensor scale_t,
                   Tensor column_sums, Tensor amax_out, Tensor amax_in, bool trust_amax) {
  te_quantize_args args = plain_args(input, format_of(block_rows, block_columns, scale_kind), data, scale,
                                     data_t, scale_t, column_sums);
  args.amax_in = amax_in;
  args.amax_out = amax_out;
  args.trust_amax = trust_amax;
  return te_quantize(context, &args);
}

// Apart from `quantize` because every argument costs host time, which small dense layers cannot spare.
te_status quantize_fused(const te_context *context, Tensor input, int64_t block_rows, int64_t block_columns,
                         int64_t scale_kind, Tensor data, Tensor scale, Tensor data_t, Tensor scale_t,
                         Tensor column_sums, Tensor row_weight_gradient, Tensor plan, int64_t groups,
                         Tensor gather, Tensor up, Tensor gradient, Tensor row_weight, int64_t activation,
                         bool joined) {
  te_quantize_args args = plain_args(input, format_of(block_rows, block_columns, scale_kind), data, scale,
                                     data_t, scale_t, column_sums);
  args.groups = {plan, groups};
  args.gather = gather;
  args.gate = {up, gradient, row_weight, row_weight_gradient, static_cast<te_activation>(activation), joined};
  return te_quantize(context, &args);
}

te_status dequantize(const te_context *context, Tensor data, Tensor scale, int64_t block_rows,
                     int64_t block_columns, int64_t scale_kind, Tensor out) {
  const te_quantized input{data, scale_of(scale), format_of(block_rows, block_columns, scale_kind)};
  return te_dequantize(context, &input, &out);
}

te_status record_amax(const te_context *context, Tensor history, Tensor amax, int64_t margin,
                      bool most_recent) {
  const te_history_args args{sizeof args, history, amax, static_cast<int>(margin), most_recent};
  return te_record_amax(context, &args);
}

}  // namespace

TE_OPERATORS(registry) {
  const std::string format = "int block_rows, int block_columns, int scale_kind, ";
  const std::string common = "Tensor? input, " + format +
                             "Tensor(a!)? data, Tensor(b!)? scale, Tensor(c!)? data_t, Tensor(d!)? scale_t, "
                             "Tensor(e!)? column_sums, ";
  registry.add<quantize>("quantize", common + "Tensor(f!)? amax_out, Tensor? amax_in, bool trust_amax");
  registry.add<quantize_fused>(
      "quantize_fused", common +
                            "Tensor(f!)? row_weight_gradient, Tensor? plan, int groups, Tensor? gather, "
                            "Tensor? up, Tensor? gradient, Tensor? row_weight, int activation, bool joined");
  registry.add<dequantize>("dequantize", "Tensor? data, Tensor? scale, " + format + "Tensor(a!)? out");
  registry.add<record_amax>("record_amax", "Tensor(a!)? history, Tensor? amax, int margin, bool most_recent");
}

}  // namespace te::bindings
