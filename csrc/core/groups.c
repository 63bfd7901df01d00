#include "core/check.h"

te_status te_plan_groups(const te_context *caller, const te_tensor *sizes, int64_t rows,
                         const te_groups *groups) {
  te_context context;
  TE_TRY(te_enter(&context, caller));
  TE_REQUIRE(sizes && groups && rows >= 0, "sizes and groups must be given, and rows not negative");
  te_tensor checked_sizes = *sizes;
  te_groups checked_groups = *groups;
  TE_TRY(te_check_plan_room(&checked_groups, rows));
  TE_TRY(te_check_tensor("sizes", &checked_sizes, TE_INDICES, 1, 1, groups->count));
  return context.backend->plan_groups(&context, &checked_sizes, rows, &checked_groups);
}
