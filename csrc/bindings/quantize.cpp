// Operators for quantizing and dequantizing.
#include "bindings/options.h"
#include "torch_backend.h"

namespace te::bindings {
namespace {

using backend::Tensor;

te_status quantize(const te_context *context, Tensor input, int64_t block_rows, int64_t block_columns,
                   int64_t scale_kind, Tensor data, Tensor scale, Tensor data_t, Tensor scale_t,
                   Tensor amax) {
  te_quantize_args args{};
  args.size = sizeof args;
  args.input = input;
  args.format = format_of(block_rows, block_columns, scale_kind);
  args.data = data;
  args.scale = scale_of(scale);
  args.data_t = data_t;
  args.scale_t = scale_of(scale_t);
  args.amax_in = amax;
  args.trust_amax = te_present(&amax);
  return te_quantize(context, &args);
}

te_status dequantize(const te_context *context, Tensor data, Tensor scale, int64_t block_rows,
                     int64_t block_columns, int64_t scale_kind, Tensor out) {
  const te_quantized input{data, scale_of(scale), format_of(block_rows, block_columns, scale_kind)};
  return te_dequantize(context, &input, &out);
}

}  // namespace

TE_OPERATORS(registry) {
  const std::string format = "int block_rows, int block_columns, int scale_kind, ";
  registry.add<quantize>("quantize",
                         "Tensor? input, " + format +
                             "Tensor(a!)? data, Tensor(b!)? scale, Tensor(c!)? data_t, Tensor(d!)? scale_t, "
                             "Tensor? amax");
  registry.add<dequantize>("dequantize", "Tensor? data, Tensor? scale, " + format + "Tensor(a!)? out");
}

}  // namespace te::bindings
