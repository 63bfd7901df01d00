/* What experts and MLPs have in common: their activation, and the backward of their down projection. */
#ifndef TE_CORE_PLAN_DOWN_H
#define TE_CORE_PLAN_DOWN_H

#include "core/plan/dense.h"

/* The activation or, given its gradient, that of the saved `inner`. */
te_source te_activated(const te_layer *layer, const te_saved *saved, te_tensor gradient);

/* The activation's gradient, with the LoRA term in `d_hidden`, whose `out` it takes from scratch. */
te_status te_hidden_gradient(te_run *run, const te_dense *down, te_gradient *gradient, const te_saved *saved,
                             te_epilogue *d_hidden);

/* Gives the down weight's gradient as a result, and that of the activation in scratch, each if it is
 * wanted. The first comes first, so that its operands are freed before the second is allocated. */
te_status te_backward_down(te_run *run, const te_dense *down, te_source dy, const te_saved *saved,
                           te_epilogue *d_hidden);

#endif
