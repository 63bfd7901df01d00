/* What a GPU's FP8 units can take, and why a GEMM could not go to them. */
#ifndef TE_CORE_EMULATION_H
#define TE_CORE_EMULATION_H

#include "core/te.h"

enum { TE_FIRST_WITH_FP8 = 89 };

/* Whether mma.sync, which the portable engine uses, reaches the FP8 units at this compute capability. On
 * Hopper and sm_100 only their own instructions do. */
#define TE_HAS_FP8_MMA(capability) ((capability) == 89 || (capability) >= 120)

/* Whether an operand's scales change along K only from tile to tile, so that a kernel can apply them to sums.
 */
static inline bool te_scales_follow_tiles(const te_quantized *q) {
  return q->format.block_columns == 0 || q->format.block_columns == TE_TILE;
}

/* For a checked GEMM that is about to be dequantized on a device of this capability (90 for Hopper), with
 * the search begun at `engine`. NULL unless it is a GEMM of two FP8 operands with something to sum. */
const char *te_emulation_cause(const te_gemm_args *args, te_engine engine, int capability);

/* Keeps the first cause that is not NULL, for te_first_emulation. */
void te_note_emulation(const char *cause);

#endif
