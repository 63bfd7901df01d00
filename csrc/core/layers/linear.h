/* The linear layer on tensors that exist already, for its two interfaces: layers.h and te.h. */
#ifndef TE_CORE_LAYERS_LINEAR_H
#define TE_CORE_LAYERS_LINEAR_H

#include "core/layers/dense.h"

te_status te_run_linear_forward(te_run *run, const te_linear_inputs *inputs, const te_saved *saved,
                                te_tensor y);

/* Each gradient is optional. `dw` is added to if it is the inputs' `main_grad`. */
typedef struct {
  te_tensor dx, dw, db;
  int dw_axes; /* Unless it is 0, `dw` is a result that is still to be allocated. */
} te_linear_gradients;

te_status te_run_linear_backward(te_run *run, const te_linear_gradient_inputs *inputs, const te_saved *saved,
                                 te_linear_gradients out);

#endif
