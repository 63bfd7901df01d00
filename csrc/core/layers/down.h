/* What the two MLPs have in common: the backward of their down projection. */
#ifndef TE_CORE_LAYERS_DOWN_H
#define TE_CORE_LAYERS_DOWN_H

#include "core/layers/dense.h"
#include "core/layers/saved.h"

/* Gives the down weight's gradient as the last result, and that of the activation in scratch, each if it is
 * wanted. The first comes first, so that its operands are freed before the second is allocated. */
te_status te_backward_down(te_run *run, const te_dense *down, const te_source *dy, const te_saved *saved,
                           te_tensor *d_hidden);

#endif
