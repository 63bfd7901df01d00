/* Finds or makes the plan for a call, and runs it. */
#include <math.h>
#include <pthread.h>
#include <stdlib.h>
#include <string.h>

#include "core/plan/run.h"
#include "cuda/attention/graph.h"
#include "cuda/common/kernels.h"

/* Buckets are generous: planning a new one is slow, while empty sequences cost a call little, and room for
 * longer ones nothing. */
enum { FEWEST_SEQUENCES = 16, SHORTEST = 8192 };

typedef struct entry {
  te_attention_plan plan;
  struct entry *next;
} entry;

static pthread_mutex_t lock = PTHREAD_MUTEX_INITIALIZER; /* A handle serves one thread at a time. */
static void *handles[TE_MAX_DEVICES];
static entry *plans;

static bool is_backward(const te_attention *a) { return te_present(&a->tensors[TE_D_OUT]); }
static int first_result(const te_attention *a) { return is_backward(a) ? TE_DQ : TE_OUT; }

/* The type and shape that q and k imply for a tensor. */
static te_tensor dense_view(const te_attention *a, int port) {
  const te_tensor *q = &a->tensors[TE_Q];
  const int64_t heads = a->tensors[te_has_kv_heads(port) ? TE_K : TE_Q].shape[1];
  return port == TE_LOGSUMEXP ? te_dense_view(TE_F32, q->shape[0], heads, 1)
                              : te_dense_view(q->dtype, q->shape[0], heads, q->shape[2]);
}

static te_status check(const te_attention *a) {
  const te_tensor *q = &a->tensors[TE_Q];
  const int64_t kv_heads = a->tensors[TE_K].shape[1];
  TE_REQUIRE((q->dtype == TE_BF16 || q->dtype == TE_F16) && kv_heads > 0 && q->shape[1] % kv_heads == 0,
             "attention takes 16-bit heads, and as many of q for each one of k");
  TE_REQUIRE(a->starts.dtype == TE_I32 && a->starts.shape[2] > 1 && a->starts.stride[2] == 1 &&
                 a->longest > 0 && a->longest <= INT32_MAX,
             "attention takes the starts of its sequences in contiguous int32, and a bound on their lengths");
  for (int port = 0; port < first_result(a); port++) {
    const te_tensor *t = &a->tensors[port];
    const te_tensor dense = dense_view(a, port);
    TE_REQUIRE(t->dtype == dense.dtype && !memcmp(t->shape, dense.shape, sizeof t->shape),
               "the type or shape of attention's tensor %d does not match those of q and k", port);
    /* Some of its kernels take 32-bit sizes, and dq's sums have four bytes to an element. */
    if (te_times(t->shape[0], te_max(t->stride[0], dense.stride[0])) > INT32_MAX / 2)
      return TE_FAIL(TE_UNSUPPORTED, "the batch is too large for cuDNN");
  }
  return te_ok();
}

/* Forward may have gaps between tokens. In backward, cuDNN 9.19 adds to dq's sums at the offsets of q, so it
 * would write out of bounds. */
static bool is_packed(const te_tensor *t, bool may_have_gaps) {
  const int64_t width = t->shape[1] * t->shape[2];
  const bool has_dense_tokens = t->stride[2] == 1 && (t->shape[1] == 1 || t->stride[1] == t->shape[2]);
  const bool has_safe_gaps = may_have_gaps && t->stride[0] > width && t->stride[0] % TE_CHUNK == 0;
  return has_dense_tokens && (t->stride[0] == width || has_safe_gaps) && (uintptr_t)t->data % 16 == 0;
}

/* Replaces each input that cuDNN cannot read as it is by a copy. */
static te_status pack_inputs(const te_context *context, te_attention *a) {
  _Static_assert((int)TE_DQ <= (int)TE_MAX_COPIES, "one launch copies them all");
  te_copy_job jobs[TE_DQ];
  int count = 0;
  for (int port = 0; port < first_result(a); port++) {
    te_tensor *t = &a->tensors[port];
    if (is_packed(t, !is_backward(a))) continue;
    te_tensor copy = dense_view(a, port);
    TE_TRY(te_scratch(context, te_view_bytes(&copy), 1, &copy.data));
    jobs[count++] = (te_copy_job){*t, copy, .factor = 1};
    *t = copy;
  }
  return te_cuda_copy(context, jobs, count);
}

static te_status alloc_results(const te_context *context, te_allocator allocator, te_attention *a) {
  const int first = first_result(a);
  const int end = is_backward(a) ? TE_ATTENTION_TENSORS : TE_D_OUT;
  for (int port = first; port < end; port++) {
    te_tensor *result = &a->tensors[port];
    *result = dense_view(a, port);
    if (!allocator.alloc_result(context->user, port - first, port, result))
      return te_out_of_memory((double)te_view_bytes(result), "results");
  }
  return te_ok();
}

static te_attention_form form_of(const te_context *context, const te_attention *a) {
  const te_tensor *t = a->tensors;
  te_attention_form form = {.device = context->device,
                            .dtype = t[TE_Q].dtype,
                            .heads = t[TE_Q].shape[1],
                            .kv_heads = t[TE_K].shape[1],
                            .head_dim = t[TE_Q].shape[2],
                            .is_backward = is_backward(a),
                            .is_causal = a->is_causal,
                            .has_window = a->is_causal && a->window >= 0};
  for (int i = 0; i < TE_ATTENTION_TENSORS; i++) form.token_strides[i] = t[i].stride[0];
  return form;
}

/* The oldest that is large enough, so that a call which is repeated gets the same kernel. */
static const te_attention_plan *find_plan(const te_attention_form *form, int64_t sequences, int64_t longest) {
  entry **link = &plans;
  for (; *link; link = &(*link)->next) {
    const te_attention_plan *plan = &(*link)->plan;
    if (plan->sequences >= sequences && plan->longest >= longest && !memcmp(&plan->form, form, sizeof *form))
      return plan;
  }
  if (!(*link = calloc(1, sizeof **link))) return NULL;
  te_attention_plan *plan = &(*link)->plan;
  *plan = (te_attention_plan){.form = *form,
                              .sequences = te_power_of_two_bucket(sequences, FEWEST_SEQUENCES),
                              .longest = te_power_of_two_bucket(longest, SHORTEST)};
  void **handle = &handles[form->device];
  if (!*handle) plan->error = te_cudnn_library()->Create(handle);
  te_plan_attention(*handle, plan);
  return plan;
}

/* The ports that are on the device, and the workspace. cuDNN clears what it needs of them. They are cut from
 * one allocation, since each costs the host as much as a launch. */
static te_status find_data(const te_context *context, const te_attention *a, const te_attention_plan *plan,
                           void **data, void **workspace) {
  const te_attention_form *f = &plan->form;
  const int64_t rows = f->is_backward ? a->tensors[TE_Q].shape[0] * f->heads : 0;
  const int64_t grouped = f->heads != f->kv_heads ? rows * f->head_dim : 0;
  const int64_t pitch = te_round_up(plan->sequences + 1, 2);
  const struct {
    void **place;
    int64_t bytes;
  } parts[] = {{workspace, plan->workspace_bytes},
               {&data[PORT_ROW_SUMS], rows * (int64_t)sizeof(float)},
               {&data[PORT_DQ_SUMS], rows * f->head_dim * (int64_t)sizeof(float)},
               {&data[PORT_DK_HEADS], grouped * (int64_t)sizeof(uint16_t)},
               {&data[PORT_DV_HEADS], grouped * (int64_t)sizeof(uint16_t)},
               {&data[PORT_OFFSETS], (TE_ATTENTION_TENSORS + 1) * pitch * (int64_t)sizeof(int64_t)}};
  enum { PARTS = sizeof parts / sizeof *parts, ALIGNMENT = 512 };
  int64_t starts[PARTS + 1] = {0};
  void *memory = NULL;
  for (int i = 0; i < PARTS; i++) starts[i + 1] = starts[i] + te_round_up(parts[i].bytes, ALIGNMENT);
  TE_TRY(te_scratch(context, starts[PARTS], 1, &memory));
  for (int i = 0; i < PARTS; i++) *parts[i].place = (char *)memory + starts[i];
  int64_t *table = data[PORT_OFFSETS];
  for (int i = 0; i < TE_ATTENTION_TENSORS; i++) data[i] = a->tensors[i].data;
  for (int i = 0; i <= TE_ATTENTION_TENSORS; i++) data[PORT_OFFSETS + i] = table + i * pitch;
  return te_cuda_ragged_offsets(context, a, plan->sequences, table, pitch);
}

static te_status execute(const te_context *context, const te_attention *a, const te_attention_plan *plan) {
  float scalars[] = {a->scale, 1, -INFINITY, (float)(a->window + 1)};
  void *data[PORT_COUNT] = {0}, *pointers[TE_MOST_BOUND], *workspace = NULL;
  TE_TRY(find_data(context, a, plan, data, &workspace));
  for (int port = PORT_SCALE; port < PORT_COUNT; port++) data[port] = &scalars[port - PORT_SCALE];
  for (int i = 0; i < plan->bound; i++) pointers[i] = data[plan->ports[i]];
  int error = 0;
  te_descriptor pack = TE_DESCRIBE(&error, PACK, {PACK_POINTERS, TYPE_VOID_PTR, plan->bound, pointers},
                                   {PACK_IDS, TYPE_INT64, plan->bound, plan->ids},
                                   {PACK_WORKSPACE, TYPE_VOID_PTR, 1, &workspace});
  const te_cudnn *cudnn = te_cudnn_library();
  pthread_mutex_lock(&lock);
  if (!error) error = cudnn->SetStream(handles[context->device], context->stream);
  if (!error) error = cudnn->BackendExecute(handles[context->device], plan->plan, pack);
  pthread_mutex_unlock(&lock);
  if (pack) cudnn->BackendDestroyDescriptor(pack);
  return error ? TE_FAIL(TE_DEVICE_ERROR, "cuDNN's attention failed with status %d", error) : te_ok();
}

te_status te_cuda_attend(const te_context *context, te_allocator allocator, te_attention attention) {
  te_attention *a = &attention;
  TE_TRY(te_cuda_enter(context));
  if (!te_cudnn_library()) return TE_FAIL(TE_UNSUPPORTED, "torch has loaded no cuDNN 9.19 or later");
  TE_TRY(check(a));
  TE_TRY(pack_inputs(context, a));
  TE_TRY(alloc_results(context, allocator, a));
  const te_attention_form form = form_of(context, a);
  pthread_mutex_lock(&lock);
  const te_attention_plan *plan = find_plan(&form, a->starts.shape[2] - 1, a->longest);
  pthread_mutex_unlock(&lock);
  if (!plan) return te_out_of_memory(sizeof(entry), "a plan of attention");
  if (plan->error) return TE_FAIL(TE_UNSUPPORTED, "cuDNN has no plan for it (status %d)", plan->error);
  return execute(context, a, plan);
}
