/* The operations for a caller in the core, which has entered the context. They change their arguments. */
#ifndef TE_CORE_OPERATIONS_H
#define TE_CORE_OPERATIONS_H

#include "core/check.h"

/* A job that reads `parts`, which must fit together. A single part with data is a plain input. */
te_quantize_job te_job_of_parts(te_parts parts);

/* The matrices that a job reads, whatever its outputs. */
te_extent te_extent_of(const te_quantize_job *job);

/* Fills in each job's `extent`. None may read what another writes. */
te_status te_run_quantize(const te_context *context, te_quantize_job *jobs, int count);

/* At most TE_MAX_COPIES, of which none reads what another writes. */
te_status te_run_copies(const te_context *context, te_copy_job *jobs, int count);

/* With grouped rows, those of `out` past the last group are left alone. */
te_status te_run_gemm(const te_context *context, te_gemm_args *args, const te_gemm_config *config);

/* Zeroes those rows of a checked output. */
te_status te_zero_tail(const te_context *context, const te_groups *groups, const te_tensor *out);

/* te_run_gemm plus `lora_term`, unless that is absent. With one it does not accumulate. */
te_status te_run_lora_gemm(const te_context *context, te_gemm_args *args, te_lora_term lora_term,
                           const te_gemm_config *config);

#endif
