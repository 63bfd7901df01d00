/* Why a GPU could not give an FP8 product to its FP8 units. */
#ifndef TE_CORE_EMULATION_H
#define TE_CORE_EMULATION_H

#include "core/te.h"

/* For a checked product that is about to be dequantized on a device of this capability (90 for Hopper), with
 * the search begun at `engine`. NULL unless it is a product of two FP8 operands with something to sum. */
const char *te_emulation_cause(const te_gemm_args *args, te_engine engine, int capability);

/* Keeps the first cause that is not NULL, for te_first_emulation. */
void te_note_emulation(const char *cause);

#endif
