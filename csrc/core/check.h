/* Validation shared by the core's entry points. */
#ifndef TE_CORE_CHECK_H
#define TE_CORE_CHECK_H

#include "core/backend.h"

/* Sets of dtypes. With TE_OPTIONAL in the set, an absent tensor passes every check. */
enum {
  TE_OPTIONAL = 1 << TE_NONE,
  TE_ONLY_F32 = 1 << TE_F32,
  TE_ONLY_I32 = 1 << TE_I32,
  TE_FLOATS = 1 << TE_F32 | 1 << TE_BF16 | 1 << TE_F16,
  TE_FP8 = 1 << TE_E4M3 | 1 << TE_E5M2,
  TE_INDICES = 1 << TE_I32 | 1 << TE_I64
};

enum { TE_ANY = -1 }; /* In place of an axis length. */

/* Checks dtype and shape, and zeroes the strides of axes of length 1 as back ends expect. */
te_status te_check_tensor(const char *name, te_tensor *t, unsigned dtypes, int64_t batch, int64_t rows,
                          int64_t columns);

/* As te_check_tensor; also refuses a view that repeats elements. */
te_status te_check_output(const char *name, te_tensor *t, unsigned dtypes, int64_t batch, int64_t rows,
                          int64_t columns);

/* As te_check_tensor, for a matrix whose rows are each shared by an equal run of `rows` rows. */
te_status te_check_shared_rows(const char *name, te_tensor *t, unsigned dtypes, int64_t rows,
                               int64_t columns);

/* Refuses a view so large that sizes of scratch for it, padded as they may be, could overflow. */
te_status te_check_size(const char *name, const te_tensor *t);

te_status te_check_dense(const char *name, const te_tensor *t);
te_status te_check_format(te_format format);
te_status te_check_engine(te_engine engine);

/* Checks an operand whose scale has batch 1 or `owners`. */
te_status te_check_quantized(const char *name, te_quantized *q, int64_t owners);

/* Checks the room for a plan of `rows` rows; TE_ANY accepts any number. */
te_status te_check_plan_room(te_groups *groups, int64_t rows);

/* Checks a finished plan likewise, and on the host its records too. */
te_status te_check_groups(const te_context *context, te_groups *groups, int64_t rows);

/* Checks `rows` histories of te_history_args, one under the other. */
te_status te_check_history(te_tensor *history, unsigned dtypes, int64_t rows);

/* Adopts and checks a config; NULL is the default one. */
te_status te_adopt_config(te_gemm_config *ours, const te_gemm_config *theirs);

/* Copies a caller's sized struct into this version's, zero-filling what an older caller lacks. */
te_status te_adopt(const char *name, void *ours, size_t our_size, const void *theirs);

/* Adopts the caller's context and lets its back end prepare the thread. */
te_status te_enter(te_context *ours, const te_context *theirs);

#endif
