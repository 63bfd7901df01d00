// Operators for products and group plans.
#include "bindings/formats.h"

namespace te::bindings {
namespace {

te_status gemm(const te_context *context, Tensor out, Tensor a, Tensor a_scale, int64_t a_rows,
               int64_t a_columns, int64_t a_kind, Tensor b, Tensor b_scale, int64_t b_rows, int64_t b_columns,
               int64_t b_kind, Tensor bias, bool fast_accumulation, bool accumulate, int64_t engine,
               Tensor plan, int64_t grouping) {
  const int64_t groups = grouping == TE_GROUPED_DEPTH ? out.shape[0] : b.shape[0];
  const te_gemm_args args{sizeof args,
                          {a, scale_of(a_scale), format_of(a_rows, a_columns, a_kind)},
                          {b, scale_of(b_scale), format_of(b_rows, b_columns, b_kind)},
                          bias,
                          out,
                          static_cast<te_grouping>(grouping),
                          {plan, groups}};
  const te_gemm_config config{sizeof config, fast_accumulation, accumulate, static_cast<te_engine>(engine)};
  return te_gemm(context, &args, &config);
}

te_status plan_groups(const te_context *context, Tensor sizes, int64_t rows, Tensor plan) {
  const te_groups groups{plan, sizes.shape[2]};
  return te_plan_groups(context, &sizes, rows, &groups);
}

}  // namespace

TE_OPERATORS(registry) {
  registry.add<gemm>("gemm",
                     "Tensor(a!)? out, Tensor? a, Tensor? a_scale, int a_rows, int a_columns, int a_kind, "
                     "Tensor? b, Tensor? b_scale, int b_rows, int b_columns, int b_kind, Tensor? bias, "
                     "bool fast_accumulation, bool accumulate, int engine, Tensor? plan, int grouping");
  registry.add<plan_groups>("plan_groups", "Tensor? sizes, SymInt rows, Tensor(a!)? plan");
}

}  // namespace te::bindings
