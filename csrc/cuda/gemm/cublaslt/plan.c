/* cuBLASLt is column-major, so out = a * b^T is computed as out^T = b * a^T: our b is its A, our a its B.
 *
 * Descriptors carry per-call pointers and are cheap, so each call makes its own and threads share none. Only
 * the slow part, the heuristic's answer, is cached. */
#include "cuda/gemm/cublaslt/plan.h"

#include <pthread.h>
#include <string.h>

enum { WORKSPACE_BYTES = 32 << 20, CACHE_SLOTS = 1021, CANDIDATES = 4 };

typedef struct {
  const te_cublaslt *lt;
  cublasLtHandle_t handle;
  cublasLtMatmulDesc_t operation;
  cublasLtMatrixLayout_t a, b, out;
  cublasLtMatmulPreference_t preference;
} descriptors;

typedef struct {
  te_lt_problem problem;
  bool supported;
  size_t workspace_bytes;
  cublasLtMatmulAlgo_t algorithm;
} plan;

#define CHECK(call) TE_TRY(te_cublaslt_check(d->lt->call, #call))
#define SET(attribute, type, value) \
  CHECK(MatmulDescSetAttribute(d->operation, CUBLASLT_MATMUL_DESC_##attribute, &(type){value}, sizeof(type)))
#define PREFER(attribute, type, value)                                                                \
  CHECK(MatmulPreferenceSetAttribute(d->preference, CUBLASLT_MATMUL_PREF_##attribute, &(type){value}, \
                                     sizeof(type)))

static te_status describe_matrix(const descriptors *d, te_lt_matrix m, int32_t batch,
                                 cublasLtMatrixLayout_t *layout) {
  CHECK(MatrixLayoutCreate(layout, (cudaDataType)m.type, (uint64_t)m.columns, (uint64_t)m.rows, m.pitch));
  if (batch == 1) return te_ok();
  CHECK(MatrixLayoutSetAttribute(*layout, CUBLASLT_MATRIX_LAYOUT_BATCH_COUNT, &batch, sizeof batch));
  CHECK(MatrixLayoutSetAttribute(*layout, CUBLASLT_MATRIX_LAYOUT_STRIDED_BATCH_OFFSET, &m.batch_stride,
                                 sizeof m.batch_stride));
  return te_ok();
}

static te_status describe_scales(const descriptors *d, const te_lt_problem *problem,
                                 const te_lt_pointers *pointers) {
  SET(A_SCALE_POINTER, const void *, pointers->b_scale);
  SET(B_SCALE_POINTER, const void *, pointers->a_scale);
  SET(FAST_ACCUM, int8_t, (int8_t)problem->fast_accumulation);
  if (problem->a_scale_mode == CUBLASLT_MATMUL_MATRIX_SCALE_SCALAR_32F) return te_ok();
  SET(A_SCALE_MODE, int32_t, (int32_t)problem->b_scale_mode);
  SET(B_SCALE_MODE, int32_t, (int32_t)problem->a_scale_mode);
  return te_ok();
}

static te_status describe(descriptors *d, const te_lt_problem *problem, const te_lt_pointers *pointers) {
  CHECK(MatmulDescCreate(&d->operation, CUBLAS_COMPUTE_32F, CUDA_R_32F));
  if (!problem->b.transposed) SET(TRANSA, int32_t, CUBLAS_OP_T);
  if (problem->a.transposed) SET(TRANSB, int32_t, CUBLAS_OP_T);
  if (pointers->a_scale) TE_TRY(describe_scales(d, problem, pointers));
  if (problem->factors_on_device) SET(POINTER_MODE, int32_t, CUBLASLT_POINTER_MODE_DEVICE);
  if (pointers->bias) {
    SET(EPILOGUE, uint32_t, CUBLASLT_EPILOGUE_BIAS);
    SET(BIAS_POINTER, const void *, pointers->bias);
    SET(BIAS_DATA_TYPE, int32_t, (int32_t)problem->bias_type);
  }
  TE_TRY(describe_matrix(d, problem->a, (int32_t)problem->batch, &d->a));
  TE_TRY(describe_matrix(d, problem->b, (int32_t)problem->batch, &d->b));
  return describe_matrix(d, problem->out, (int32_t)problem->batch, &d->out);
}

static void release(const descriptors *d) {
  if (d->preference) d->lt->MatmulPreferenceDestroy(d->preference);
  if (d->out) d->lt->MatrixLayoutDestroy(d->out);
  if (d->b) d->lt->MatrixLayoutDestroy(d->b);
  if (d->a) d->lt->MatrixLayoutDestroy(d->a);
  if (d->operation) d->lt->MatmulDescDestroy(d->operation);
}

/* With a float32 addend the largest tiles are up to half as slow again, though cuBLASLt ranks them first. */
static te_status is_overrated(const descriptors *d, const te_lt_problem *problem,
                              const cublasLtMatmulAlgo_t *algorithm, bool *is) {
  uint32_t tile = 0;
  size_t written;
  if (problem->fast_accumulation && problem->accumulate && problem->out.type == CUDA_R_32F)
    CHECK(
        MatmulAlgoConfigGetAttribute(algorithm, CUBLASLT_ALGO_CONFIG_TILE_ID, &tile, sizeof tile, &written));
  *is = tile == CUBLASLT_MATMUL_TILE_128x256 || tile == CUBLASLT_MATMUL_TILE_256x128;
  return te_ok();
}

static te_status ask_heuristic(const descriptors *d, uint32_t reductions, plan *p) {
  PREFER(REDUCTION_SCHEME_MASK, uint32_t, reductions);
  cublasLtMatmulHeuristicResult_t ranked[CANDIDATES] = {0};
  int found = 0;
  const cublasStatus_t status = d->lt->MatmulAlgoGetHeuristic(
      d->handle, d->operation, d->b, d->a, d->out, d->out, d->preference, CANDIDATES, ranked, &found);
  /* It answers some combinations of types that it lacks with "invalid value". */
  if (status != CUBLAS_STATUS_NOT_SUPPORTED && status != CUBLAS_STATUS_INVALID_VALUE) {
    TE_TRY(te_cublaslt_check(status, "MatmulAlgoGetHeuristic"));
  }
  p->supported = status == CUBLAS_STATUS_SUCCESS && found > 0;
  int best = 0;
  bool overrated = true;
  for (int i = 0; p->supported && overrated && i < found; i++) {
    TE_TRY(is_overrated(d, &p->problem, &ranked[i].algo, &overrated));
    if (!overrated) best = i;
  }
  p->workspace_bytes = ranked[best].workspaceSize;
  p->algorithm = ranked[best].algo;
  return te_ok();
}

/* An algorithm that splits K into parts that do not divide it may drop the end of K: NVIDIA's known issue
 * 6580689. */
static te_status may_drop_depth(const descriptors *d, const plan *p, bool *may) {
  const te_lt_matrix *a = &p->problem.a;
  int32_t splits = 1;
  size_t written;
  if (p->supported) {
    CHECK(MatmulAlgoConfigGetAttribute(&p->algorithm, CUBLASLT_ALGO_CONFIG_SPLITK_NUM, &splits, sizeof splits,
                                       &written));
  }
  *may = splits > 1 && (a->transposed ? a->rows : a->columns) % splits != 0;
  return te_ok();
}

static te_status choose_algorithm(descriptors *d, plan *p) {
  bool unsafe;
  CHECK(MatmulPreferenceCreate(&d->preference));
  PREFER(MAX_WORKSPACE_BYTES, uint64_t, WORKSPACE_BYTES);
  PREFER(MIN_ALIGNMENT_A_BYTES, uint32_t, 16);
  PREFER(MIN_ALIGNMENT_B_BYTES, uint32_t, 16);
  PREFER(MIN_ALIGNMENT_C_BYTES, uint32_t, 16);
  PREFER(MIN_ALIGNMENT_D_BYTES, uint32_t, 16);
  TE_TRY(ask_heuristic(d, CUBLASLT_REDUCTION_SCHEME_COMPUTE_TYPE, p)); /* Split K sums in float32. */
  TE_TRY(may_drop_depth(d, p, &unsafe));
  if (!unsafe) return te_ok();
  TE_TRY(ask_heuristic(d, CUBLASLT_REDUCTION_SCHEME_NONE, p));
  TE_TRY(may_drop_depth(d, p, &unsafe));
  p->supported &= !unsafe;
  return te_ok();
}

static size_t slot_of(const te_lt_problem *problem) {
  int64_t words[sizeof *problem / sizeof(int64_t)];
  memcpy(words, problem, sizeof words);
  uint64_t hash = 0;
  for (size_t i = 0; i < sizeof words / sizeof *words; i++)
    hash = (hash ^ (uint64_t)words[i]) * 0x100000001b3U;
  return hash % CACHE_SLOTS;
}

/* Direct-mapped, so that ever-changing token counts cannot grow it. */
static te_status find_plan(descriptors *d, const te_lt_problem *problem, plan *p) {
  static pthread_mutex_t lock = PTHREAD_MUTEX_INITIALIZER;
  static plan cache[CACHE_SLOTS];
  plan *slot = &cache[slot_of(problem)];
  pthread_mutex_lock(&lock);
  *p = *slot;
  pthread_mutex_unlock(&lock);
  if (memcmp(&p->problem, problem, sizeof *problem) == 0) return te_ok();
  p->problem = *problem;
  TE_TRY(choose_algorithm(d, p));
  pthread_mutex_lock(&lock);
  *slot = *p;
  pthread_mutex_unlock(&lock);
  return te_ok();
}

static te_status multiply(const te_context *context, descriptors *d, const te_lt_problem *problem,
                          const te_lt_pointers *pointers) {
  plan p;
  TE_TRY(te_cublaslt_handle(context, &d->handle));
  TE_TRY(describe(d, problem, pointers));
  TE_TRY(find_plan(d, problem, &p));
  if (!p.supported) return te_status_of(TE_UNSUPPORTED, "cuBLASLt has no algorithm for this product");
  void *workspace = NULL;
  if (p.workspace_bytes) TE_TRY(te_scratch(context, 1, p.workspace_bytes, &workspace));
  const te_lt_factors on_host = {1.0F, problem->accumulate ? 1.0F : 0.0F};
  const te_lt_factors *factors = problem->factors_on_device ? pointers->factors : &on_host;
  return te_cublaslt_check(
      d->lt->Matmul(d->handle, d->operation, &factors->alpha, pointers->b, d->b, pointers->a, d->a,
                    &factors->beta, pointers->addend, d->out, pointers->out, d->out, &p.algorithm, workspace,
                    p.workspace_bytes, te_cuda_stream(context)),
      "cublasLtMatmul");
}

te_status te_cublaslt_run(const te_context *context, const te_lt_problem *problem,
                          const te_lt_pointers *pointers) {
  descriptors d = {.lt = te_cublaslt_library()};
  if (!d.lt) return TE_FAIL(TE_DEVICE_ERROR, "cannot open libcublasLt.so.13 or libcublasLt.so.12");
  const te_status status = multiply(context, &d, problem, pointers);
  release(&d);
  return status;
}
