/* Finds or makes the plan for a call, and runs it. */
#include <math.h>
#include <pthread.h>
#include <stdlib.h>
#include <string.h>

#include "cuda/attention/graph.h"

/* A new bucket takes a tenth of a second to plan. An empty sequence costs a call under a microsecond, and
 * room for longer sequences costs nothing. */
enum { FEWEST_SEQUENCES = 16, SHORTEST = 8192 };

typedef struct entry {
  te_attention_plan plan;
  struct entry *next;
} entry;

static pthread_mutex_t lock = PTHREAD_MUTEX_INITIALIZER; /* A handle serves one thread at a time. */
static void *handles[TE_MAX_DEVICES];
static entry *plans;

static int64_t bucket(int64_t size, int64_t least) {
  while (least < size) least *= 2;
  return least;
}

static te_attention_form form_of(const te_context *context, const te_attention *a) {
  const te_tensor *t = a->tensors;
  te_attention_form form = {.device = context->device,
                            .dtype = t[TE_Q].dtype,
                            .heads = t[TE_Q].shape[1],
                            .kv_heads = t[TE_K].shape[1],
                            .head_dim = t[TE_Q].shape[2],
                            .is_backward = t[TE_D_OUT].dtype != TE_NONE,
                            .is_causal = a->is_causal,
                            .has_window = a->is_causal && a->window >= 0};
  for (int i = 0; i < TE_ATTENTION_TENSORS; i++) form.token_strides[i] = t[i].stride[0];
  return form;
}

static te_status check_tensor(const te_attention *a, const te_attention_form *f, int port) {
  const te_tensor *t = &a->tensors[port];
  const bool is_heads = port != TE_LOGSUMEXP;
  const int64_t tokens = a->tensors[TE_Q].shape[0], heads = te_has_kv_heads(port) ? f->kv_heads : f->heads;
  const int64_t columns = is_heads ? f->head_dim : 1;
  TE_REQUIRE(t->dtype == (is_heads ? f->dtype : TE_F32) && t->shape[0] == tokens && t->shape[1] == heads &&
                 t->shape[2] == columns,
             "the type or shape of attention's tensor %d does not match those of q and k", port);
  /* cuDNN 9.19 adds to dq's sums at the offsets of q, so it writes out of bounds if their strides differ. */
  const bool may_have_gaps = port <= TE_V && !f->is_backward;
  const bool is_packed = t->stride[2] == 1 && (heads == 1 || t->stride[1] == columns) &&
                         (may_have_gaps ? t->stride[0] >= heads * columns : t->stride[0] == heads * columns);
  if (!is_packed || (uintptr_t)t->data % 16 || (is_heads && t->stride[0] % 8))
    return TE_FAIL(TE_UNSUPPORTED, "cuDNN takes only heads that are packed and 16-byte aligned");
  /* Some of its kernels take 32-bit sizes, and dq's sums have four bytes to an element. */
  if (tokens * t->stride[0] > INT32_MAX / 2)
    return TE_FAIL(TE_UNSUPPORTED, "the batch is too large for cuDNN");
  return te_ok();
}

static te_status check(const te_attention *a, const te_attention_form *f) {
  TE_REQUIRE((f->dtype == TE_BF16 || f->dtype == TE_F16) && f->kv_heads > 0 && f->heads % f->kv_heads == 0,
             "attention takes 16-bit heads, and as many of q for each one of k");
  TE_REQUIRE(a->starts.dtype == TE_I32 && a->starts.shape[2] > 1 && a->starts.stride[2] == 1 &&
                 a->longest > 0 && a->longest <= INT32_MAX,
             "attention takes the starts of its sequences in contiguous int32, and a bound on their lengths");
  for (int port = 0; port < (f->is_backward ? TE_ATTENTION_TENSORS : TE_D_OUT); port++)
    TE_TRY(check_tensor(a, f, port));
  return te_ok();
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
  *plan = (te_attention_plan){
      .form = *form, .sequences = bucket(sequences, FEWEST_SEQUENCES), .longest = bucket(longest, SHORTEST)};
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

te_status te_cuda_attend(const te_context *context, const te_attention *a) {
  TE_TRY(te_cuda_enter(context));
  if (!te_cudnn_library()) return TE_FAIL(TE_UNSUPPORTED, "torch has loaded no cuDNN 9.19 or later");
  const te_attention_form form = form_of(context, a);
  TE_TRY(check(a, &form));
  pthread_mutex_lock(&lock);
  const te_attention_plan *plan = find_plan(&form, a->starts.shape[2] - 1, a->longest);
  pthread_mutex_unlock(&lock);
  if (!plan) return te_out_of_memory(sizeof(entry), "a plan of attention");
  if (plan->error) return TE_FAIL(TE_UNSUPPORTED, "cuDNN has no plan for it (status %d)", plan->error);
  return execute(context, a, plan);
}
