// The operator for GEMMs.
#include "bindings/options.h"
#include "core/backend.h"
#include "torch_backend.h"

namespace te::bindings {
namespace {

using backend::Tensor;

// With a grouped depth, the operands have the columns of a plan for any rows that fill as many tiles.
te_status plan_in_scratch(const te_context *context, Tensor sizes, te_gemm_args *args) {
  const int64_t count = sizes.shape[2];
  const int64_t *a = args->a.data.shape;
  const int64_t rows = args->grouping == TE_GROUPED_ROWS ? a[1] : a[2] - TE_TILE * te_group_tiles(count, 0);
  const int64_t shape[] = {1, te_plan_length(count, rows), 4};
  args->groups.count = count;
  TE_TRY(te_scratch_tensor(context, TE_I32, shape, shape[2], &args->groups.plan));
  return te_plan_groups(context, &sizes, rows, &args->groups);
}

te_status gemm(const te_context *context, Tensor out, Tensor a, Tensor a_scale, int64_t a_rows,
               int64_t a_columns, int64_t a_kind, Tensor b, Tensor b_scale, int64_t b_rows, int64_t b_columns,
               int64_t b_kind, Tensor bias, bool fast_accumulation, bool accumulate, int64_t engine,
               Tensor group_sizes, int64_t grouping) {
  te_gemm_args args{sizeof args,
                    {a, scale_of(a_scale), format_of(a_rows, a_columns, a_kind)},
                    {b, scale_of(b_scale), format_of(b_rows, b_columns, b_kind)},
                    bias,
                    out,
                    static_cast<te_grouping>(grouping),
                    {},
                    {}};
  const te_gemm_config config{sizeof config, fast_accumulation, accumulate, static_cast<te_engine>(engine)};
  if (grouping != TE_DENSE) TE_TRY(plan_in_scratch(context, group_sizes, &args));
  return te_gemm(context, &args, &config);
}

}  // namespace

TE_OPERATORS(registry) {
  registry.add<gemm>(
      "gemm",
      "Tensor(a!)? out, Tensor? a, Tensor? a_scale, int a_rows, int a_columns, int a_kind, "
      "Tensor? b, Tensor? b_scale, int b_rows, int b_columns, int b_kind, Tensor? bias, "
      "bool fast_accumulation, bool accumulate, int engine, Tensor? group_sizes, int grouping");
}

}  // namespace te::bindings
