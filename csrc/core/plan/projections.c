/* Up to three layers on one input, as one GEMM each way. */
#include "core/plan/sublayer.h"

static te_status forward(te_call *call) {
  te_sublayer sublayer;
  te_epilogue y;
  TE_TRY(te_begin_sublayer(&sublayer, call));
  TE_TRY(te_output_epilogue(call, sublayer.features, &y));
  return te_first_forward(&sublayer, y);
}

/* The outputs' gradients side by side. The GEMM reads zeros for one that is absent. */
static te_status join_dy(te_call *call, te_source *dy) {
  te_parts parts = {.side_by_side = true};
  for (int i = 0; i < TE_MAX_PARTS && call->node->outputs[i]; i++) {
    te_copy_job zeros = {.out = te_output_gradient(call, i)};
    if (!te_present(&zeros.out)) {
      const te_tensor shape = te_output_shape(call, i);
      TE_TRY(te_alloc_matrix(&call->run, shape.dtype, shape.shape[1], shape.shape[2], &zeros.out));
      TE_TRY(te_run_copies(&call->run.context, &zeros, 1));
    }
    parts.tensors[parts.count++] = zeros.out;
  }
  *dy = te_job_of_parts(parts);
  return te_ok();
}

static te_status backward(te_call *call) {
  te_sublayer sublayer;
  te_source dy;
  te_gradient gradient = {0};
  TE_TRY(te_begin_sublayer(&sublayer, call));
  TE_TRY(join_dy(call, &dy));
  TE_TRY(te_quantize_first(&sublayer, dy, NULL, &gradient));
  return te_first_backward(&sublayer, &gradient);
}

const te_kind te_projections_kind = {
    TE_HAS_LAYER, TE_SUBLAYER_OPTIONS | TE_HAS_OUTPUTS, true, te_sublayer_saves, forward, backward};
