/* cuBLASLt's heuristic is slow, and real batches bring a new token count at every step. So it is asked about
 * the problem's bucket, whose sizes are rounded up, and that answer is checked for the real sizes. */
#include "cuda/gemm/cublaslt/algorithm.h"

#include <pthread.h>
#include <string.h>

enum { WORKSPACE_BYTES = 32 << 20, CACHE_SLOTS = 4093, CANDIDATES = 4 };
/* Small sizes stay exact: they are few, and rounding would change a rank or a decoding batch severalfold. */
enum { BUCKET_STEP = 64, LARGEST_EXACT_SIZE = 256 };

#define CHECK(function) TE_TRY(te_cublaslt_check(call->lt->function, #function))
#define PREFER(attribute, type, value)                                                                      \
  CHECK(MatmulPreferenceSetAttribute(&limits->preference, CUBLASLT_MATMUL_PREF_##attribute, &(type){value}, \
                                     sizeof(type)))

/* ---- Asking the heuristic ---- */

/* With a float32 addend the largest tiles are slower, though cuBLASLt ranks them first. */
static te_status is_overrated(const te_lt_call *call, const cublasLtMatmulAlgo_t *algorithm, bool *is) {
  const te_lt_problem *problem = call->problem;
  uint32_t tile = 0;
  size_t written;
  if (problem->fast_accumulation && problem->accumulate && problem->out.type == CUDA_R_32F)
    CHECK(
        MatmulAlgoConfigGetAttribute(algorithm, CUBLASLT_ALGO_CONFIG_TILE_ID, &tile, sizeof tile, &written));
  *is = tile == CUBLASLT_MATMUL_TILE_128x256 || tile == CUBLASLT_MATMUL_TILE_256x128;
  return te_ok();
}

static te_status describe_limits(const te_lt_call *call, uint32_t reductions, te_lt_descriptor *limits) {
  CHECK(MatmulPreferenceInit_internal(&limits->preference, sizeof *limits));
  PREFER(MAX_WORKSPACE_BYTES, uint64_t, WORKSPACE_BYTES);
  PREFER(MIN_ALIGNMENT_A_BYTES, uint32_t, 16);
  PREFER(MIN_ALIGNMENT_B_BYTES, uint32_t, 16);
  PREFER(MIN_ALIGNMENT_C_BYTES, uint32_t, 16);
  PREFER(MIN_ALIGNMENT_D_BYTES, uint32_t, 16);
  PREFER(REDUCTION_SCHEME_MASK, uint32_t, reductions);
  return te_ok();
}

static te_status ask_heuristic(te_lt_call *call, uint32_t reductions, te_lt_choice *choice) {
  te_lt_descriptor limits = {.room = {0}};
  TE_TRY(describe_limits(call, reductions, &limits));
  cublasLtMatmulHeuristicResult_t ranked[CANDIDATES] = {0};
  int found = 0;
  const cublasStatus_t status = call->lt->MatmulAlgoGetHeuristic(
      call->handle, &call->matmul.operation, &call->b.layout, &call->a.layout, &call->out.layout,
      &call->out.layout, &limits.preference, CANDIDATES, ranked, &found);
  /* It answers some combinations of types that it lacks with "invalid value". */
  if (status != CUBLAS_STATUS_NOT_SUPPORTED && status != CUBLAS_STATUS_INVALID_VALUE) {
    TE_TRY(te_cublaslt_check(status, "MatmulAlgoGetHeuristic"));
  }
  const bool supported = status == CUBLAS_STATUS_SUCCESS && found > 0;
  int best = 0;
  bool overrated = true;
  for (int i = 0; supported && overrated && i < found; i++) {
    TE_TRY(is_overrated(call, &ranked[i].algo, &overrated));
    if (!overrated) best = i;
  }
  *choice = (te_lt_choice){supported, ranked[best].workspaceSize, ranked[best].algo};
  return te_ok();
}

/* An algorithm that splits K into parts that do not divide it may drop the end of K: NVIDIA's known issue
 * 6580689. */
static te_status may_drop_end_of_k(const te_lt_call *call, const te_lt_choice *choice, bool *may) {
  const te_lt_matrix *a = &call->problem->a;
  int32_t splits = 1;
  size_t written;
  if (choice->supported) {
    CHECK(MatmulAlgoConfigGetAttribute(&choice->algorithm, CUBLASLT_ALGO_CONFIG_SPLITK_NUM, &splits,
                                       sizeof splits, &written));
  }
  *may = splits > 1 && (a->transposed ? a->rows : a->columns) % splits != 0;
  return te_ok();
}

static te_status choose_exactly(te_lt_call *call, te_lt_choice *choice) {
  bool unsafe;
  TE_TRY(ask_heuristic(call, CUBLASLT_REDUCTION_SCHEME_COMPUTE_TYPE, choice)); /* Split K sums in float32. */
  TE_TRY(may_drop_end_of_k(call, choice, &unsafe));
  if (!unsafe) return te_ok();
  TE_TRY(ask_heuristic(call, CUBLASLT_REDUCTION_SCHEME_NONE, choice));
  TE_TRY(may_drop_end_of_k(call, choice, &unsafe));
  choice->supported &= !unsafe;
  return te_ok();
}

/* ---- Caches ---- */

typedef struct {
  te_lt_problem problem;
  te_lt_choice choice;
} cache_entry;

/* Direct-mapped, so that they cannot grow. There are two, so that passing token counts evict no bucket. */
static cache_entry buckets[CACHE_SLOTS], other_problems[CACHE_SLOTS];
static pthread_mutex_t cache_lock = PTHREAD_MUTEX_INITIALIZER;

static bool is_same(const te_lt_problem *a, const te_lt_problem *b) { return memcmp(a, b, sizeof *a) == 0; }

static size_t slot_of(const te_lt_problem *problem) {
  int64_t words[sizeof *problem / sizeof(int64_t)];
  memcpy(words, problem, sizeof words);
  uint64_t hash = 0;
  for (size_t i = 0; i < sizeof words / sizeof *words; i++)
    hash = (hash ^ (uint64_t)words[i]) * 0x100000001b3U;
  return hash % CACHE_SLOTS;
}

static bool look_up(const cache_entry *cache, const te_lt_problem *problem, te_lt_choice *choice) {
  const cache_entry *entry = &cache[slot_of(problem)];
  pthread_mutex_lock(&cache_lock);
  const bool found = is_same(&entry->problem, problem);
  *choice = entry->choice;
  pthread_mutex_unlock(&cache_lock);
  return found;
}

static void store(cache_entry *cache, const te_lt_problem *problem, const te_lt_choice *choice) {
  cache_entry *entry = &cache[slot_of(problem)];
  pthread_mutex_lock(&cache_lock);
  *entry = (cache_entry){*problem, *choice};
  pthread_mutex_unlock(&cache_lock);
}

/* ---- Buckets ---- */

static int64_t bucket_size(int64_t size) {
  return size <= LARGEST_EXACT_SIZE ? size : te_round_up(size, BUCKET_STEP);
}

/* Strides follow the sizes that change, since they too depend on the token count. */
static te_lt_matrix bucket_matrix(const te_lt_matrix *real) {
  te_lt_matrix m = *real;
  m.rows = bucket_size(real->rows);
  m.columns = bucket_size(real->columns);
  if (m.columns != real->columns) m.pitch = bucket_size(real->pitch);
  if (m.batch_stride && (m.rows != real->rows || m.columns != real->columns))
    m.batch_stride = m.rows * m.pitch;
  return m;
}

/* Row-scaled forward GEMMs all get one tile size. Between powers of two the heuristic varies only the cluster
 * shape, which moves a GEMM's time by a few percent either way. Loading each variant takes milliseconds. */
static bool has_wide_buckets(const te_lt_problem *problem) {
  return problem->fast_accumulation && problem->a_scale_mode == OUTER_VECTOR &&
         problem->a.rows > LARGEST_EXACT_SIZE;
}

/* A problem whose sizes are round or small is its own bucket. */
static te_lt_problem bucket_of(const te_lt_problem *problem) {
  te_lt_problem bucket = *problem;
  bucket.a = bucket_matrix(&problem->a);
  bucket.b = bucket_matrix(&problem->b);
  bucket.out = bucket_matrix(&problem->out);
  if (has_wide_buckets(problem)) bucket.a.rows = bucket.out.rows = te_power_of_two_bucket(problem->a.rows, 1);
  return bucket;
}

static te_status choose_for_bucket(const te_context *context, const te_lt_problem *bucket,
                                   const te_lt_pointers *pointers, te_lt_choice *choice) {
  if (look_up(buckets, bucket, choice)) return te_ok();
  te_lt_call call;
  TE_TRY(te_cublaslt_describe(context, bucket, pointers, &call));
  TE_TRY(choose_exactly(&call, choice));
  store(buckets, bucket, choice);
  return te_ok();
}

/* Keeps a bucket's choice supported only if it is right for the call's own sizes, K above all. */
static te_status check_for_call(te_lt_call *call, te_lt_choice *choice) {
  bool unsafe;
  TE_TRY(may_drop_end_of_k(call, choice, &unsafe));
  cublasLtMatmulHeuristicResult_t checked = {0};
  choice->supported = choice->supported && !unsafe &&
                      call->lt->MatmulAlgoCheck(call->handle, &call->matmul.operation, &call->b.layout,
                                                &call->a.layout, &call->out.layout, &call->out.layout,
                                                &choice->algorithm, &checked) == CUBLAS_STATUS_SUCCESS &&
                      checked.state == CUBLAS_STATUS_SUCCESS && checked.workspaceSize <= WORKSPACE_BYTES;
  if (checked.workspaceSize > choice->workspace_bytes) choice->workspace_bytes = checked.workspaceSize;
  return te_ok();
}

te_status te_cublaslt_choose(const te_context *context, te_lt_call *call, te_lt_choice *choice) {
  const te_lt_problem bucket = bucket_of(call->problem);
  if (is_same(&bucket, call->problem)) return choose_for_bucket(context, &bucket, call->pointers, choice);
  if (look_up(other_problems, call->problem, choice)) return te_ok();
  TE_TRY(choose_for_bucket(context, &bucket, call->pointers, choice));
  TE_TRY(check_for_call(call, choice));
  if (!choice->supported) TE_TRY(choose_exactly(call, choice));
  store(other_problems, call->problem, choice);
  return te_ok();
}
