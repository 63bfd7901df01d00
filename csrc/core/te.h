/* The C contract: FP8 quantization, GEMMs, layers and mixture-of-experts routing on borrowed memory.
 *
 * No function here allocates tensors, waits for a device, throws or exits. Each validates its arguments
 * before it writes anything, and may be called from any thread. Outputs must not overlap inputs.
 * The exception is on a GPU other than Hopper, where each kind of GEMM first waits for one small self-check.
 *
 * Argument structs begin with their own size so that they can grow: set `size` to the struct's sizeof and
 * zero what you do not use. Zero always means "absent" or "the default". They grow only at their end, so a
 * struct without a size, which others embed, never changes. */
#ifndef TE_H
#define TE_H

#include <stdbool.h>
#include <stddef.h>
#include <stdint.h>

#ifdef __cplusplus
extern "C" {
#endif

/* ---- Status ---- */

typedef enum { TE_OK = 0, TE_INVALID, TE_UNSUPPORTED, TE_NO_MEMORY, TE_DEVICE_ERROR } te_code;

typedef struct {
  te_code code;
  const char *message; /* NULL on success; else valid until this thread's next failure. */
} te_status;

/* ---- Tensors and formats ---- */

typedef enum {
  TE_NONE = 0, /* The tensor is absent. */
  TE_F32,
  TE_BF16,
  TE_F16,
  TE_E4M3,
  TE_E5M2,
  TE_E8M0,
  TE_U8, /* Also bool. */
  TE_I32,
  TE_I64,
  TE_DTYPE_COUNT
} te_dtype;

/* A view of [batch, rows, columns]; a matrix has batch 1 and a vector one row. Strides count elements and
 * are not negative. What is quantized or multiplied has at most 2^52 elements, even if they repeat. */
typedef struct {
  void *data;
  te_dtype dtype;
  int64_t shape[3];
  int64_t stride[3];
} te_tensor;

/* A view of a dense row-major matrix. */
te_tensor te_matrix(void *data, te_dtype dtype, int64_t rows, int64_t columns);

typedef enum {
  TE_SCALE_FP32 = 0, /* multiplier = FMAX / amax, at most 2^126; the scale is its reciprocal. */
  TE_SCALE_POW2,     /* The largest power of two with amax * multiplier <= FMAX, at most 2^126. */
  TE_SCALE_E8M0      /* As TE_SCALE_POW2, stored as one exponent byte. */
} te_scale_kind;

/* value[i, j] = data[i, j] * scale[i / block_rows, j / block_columns]; a block side of 0 is the whole axis.
 * The element type is that of the data. A zero or empty block has scale 1, a non-finite one scale NaN. */
typedef struct {
  int64_t block_rows;
  int64_t block_columns;
  te_scale_kind scale;
} te_format;

/* Without a scale the data stands for itself. A scale with batch 1 serves every matrix. */
typedef struct {
  te_tensor data;
  te_tensor scale;
  te_format format;
} te_quantized;

/* ---- Where a call runs ---- */

typedef struct te_backend te_backend;
const te_backend *te_cpu_backend(void);
const te_backend *te_cuda_backend(void); /* Defined only if the CUDA back end is linked in. */

typedef void (*te_task)(int64_t begin, int64_t end, void *argument);

typedef struct {
  size_t size;
  const te_backend *backend;
  int device;   /* CUDA: made the calling thread's current device. */
  void *stream; /* CUDA: a cudaStream_t. A plan may fork another from it, and joins that before returning. */
  /* Returns memory on the back end's device, 64-byte aligned (256 on CUDA), or NULL. The caller may reclaim
   * it once the call's work is complete. Never called from inside a task. */
  void *(*scratch)(void *user, size_t bytes);
  /* Runs `task` over disjoint ranges that cover [0, count), and waits. NULL runs everything serially. */
  void (*parallel_for)(int64_t count, int64_t grain, te_task task, void *argument);
  void *user;
} te_context;

/* ---- Groups: consecutive rows that belong to one expert ---- */

enum { TE_TILE = 128 };

/* Row counts, digested on the device by te_plan_groups. Each group is cut into tiles of TE_TILE rows.
 *
 * A plan serves only the number of rows that it was made for. The CPU back end refuses any other. On CUDA the
 * host cannot read the plan: results are then unspecified, but every access stays in bounds. */
typedef struct {
  te_tensor plan; /* Dense int32 [count + 1 + te_group_tiles(count, rows), 4], 16-byte aligned. */
  int64_t count;
} te_groups;

/* A bound on the tiles of `rows` rows in `count` groups that holds for any group sizes. */
int64_t te_group_tiles(int64_t count, int64_t rows);

/* `sizes` is int32 or int64 [groups->count]. A negative size counts as 0; groups are cut off at `rows`. */
te_status te_plan_groups(const te_context *context, const te_tensor *sizes, int64_t rows,
                         const te_groups *groups);

/* ---- Quantizing ---- */

/* TE_QUICK_GELU is g * sigmoid(1.702 g), and TE_RELU2 the square of TE_RELU. */
typedef enum { TE_SILU = 0, TE_GELU_TANH, TE_GELU, TE_QUICK_GELU, TE_RELU, TE_RELU2 } te_activation;

/* Replaces the input g by a gated activation or its gradient, rounded to g's type and never stored.
 *
 * With `up` alone, the matrix is act(g) * up * row_weight. With `gradient` too, it is the gradient of that
 * with respect to g and to up: two matrices (outputs of batch 2) or, if `joined`, one with the two side by
 * side. All share g's type and shape, with batch 1. */
typedef struct {
  te_tensor up;
  te_tensor gradient;
  te_tensor row_weight;          /* Optional, float32 [rows]. */
  te_tensor row_weight_gradient; /* Optional output, float32 [rows]. */
  te_activation activation;
  bool joined;
} te_gate;

/* Q(x) and Q(x^T) from one matrix x [B, R, C]. Either output may be absent, and so may either scale. Data
 * rows have unit stride, and may be widened to the next multiple of 16, which is filled with zeros.
 *
 * With `groups`, B is 1, and no block spans two groups: a scale whose block covers the whole row axis of x
 * has batch G. `data_t` is then [C, TE_TILE * tiles], each group starting on a tile with zeros between.
 * Rows past the last group read as zeros.
 *
 * With `groups`, the block must be whole, one row, 1x128 or 1x32. */
typedef struct {
  size_t size;
  te_tensor input;
  te_format format;
  te_tensor data, scale;
  te_tensor data_t, scale_t;
  te_tensor column_sums; /* Output [B or G, C]: the sums of x, unquantized. */
  /* For one scale per matrix, without groups or a gate's two gradients apart. Where amax_in[b, 0] is
   * positive, it replaces the measured amax, which saves a pass; a non-finite x still gives scale NaN.
   * `trust_amax` uses it whatever it is and measures nothing. amax_out[b] becomes {the amax used, the amax
   * measured}. Both are float32. With a scale for each row, amax_out alone may be given. */
  te_tensor amax_in, amax_out;
  bool trust_amax;
  te_groups groups;
  te_tensor gather; /* int32 [R]: row r of x is input row gather[r], or zeros if there is no such row. */
  te_gate gate;
} te_quantize_args;

te_status te_quantize(const te_context *context, const te_quantize_args *args);

/* out = the values of `input`, in float32, bfloat16 or float16. */
te_status te_dequantize(const te_context *context, const te_quantized *input, const te_tensor *out);

/* Delayed scaling. `history` is dense float32 [2 + length], zero at first: the amax for the next te_quantize
 * (its amax_in), a cursor, and a ring of past values. Adds the measured amax in `amax` (an amax_out) if it is
 * finite. The next amax is the ring's largest or newest value times 2^margin. A cursor outside the ring
 * counts as 0. */
typedef struct {
  size_t size;
  te_tensor history;
  te_tensor amax;
  int margin;
  bool most_recent;
} te_history_args;

te_status te_record_amax(const te_context *context, const te_history_args *args);

/* ---- GEMMs ---- */

typedef enum {
  TE_DENSE = 0,    /* a [B, M, K], b [B, N, K], out [B, M, N]. */
  TE_GROUPED_ROWS, /* a [M, K], b [G, N, K], out [M, N]; rows past the last group give zeros. */
  TE_GROUPED_DEPTH /* a [M, P], b [N, P], out [G, M, N]: operands are grouped data_t of te_quantize. */
} te_grouping;

/* A CUDA GEMM runs on the first engine that takes it, beginning at the one asked for. */
typedef enum {
  TE_ENGINE_AUTO = 0,
  TE_ENGINE_CUBLASLT,    /* FP8 tensor cores through cuBLASLt. */
  TE_ENGINE_SM90,        /* FP8 tensor cores through this library's Hopper kernel. */
  TE_ENGINE_DEQUANTIZED, /* Dequantize, then cuBLASLt. */
  TE_ENGINE_PORTABLE     /* This library's kernel for any GPU. Takes everything. */
} te_engine;

typedef struct {
  size_t size;
  bool fast_accumulation; /* Allows the tensor core's short accumulator to run over all of K. */
  bool accumulate;        /* Adds into `out`. */
  te_engine engine;
} te_gemm_config;

/* out = a * b^T + bias + residual. In grouped GEMMs a scale of batch G holds one set of scales per group. */
typedef struct {
  size_t size;
  te_quantized a, b;
  te_tensor bias; /* [N], or one row per matrix of b; may be rounded to bfloat16. */
  te_tensor out;
  te_grouping grouping;
  te_groups groups;
  te_tensor residual; /* Optional, in the shape of `out`. Only for a dense GEMM that does not accumulate. */
} te_gemm_args;

/* `config` may be NULL. */
te_status te_gemm(const te_context *context, const te_gemm_args *args, const te_gemm_config *config);

/* Whether dense GEMMs of this format run on the device's FP8 units. */
te_status te_is_native(const te_context *context, te_format format, bool *native);

/* ---- Plans: layers, one call each way ----
 *
 * A plan is a list of nodes over numbered slots, each of which stands for a tensor. A slot that no node
 * writes is an input. The plan holds no tensor and no size, never changes, and may run on several threads at
 * once. Each node checks its tensors when its turn comes, so a call that fails may have allocated results,
 * and a backward may have added to histories. */

enum { TE_MAX_SLOTS = 63, TE_MAX_NODES = 16 };

typedef int te_slot;       /* From 1 to TE_MAX_SLOTS - 1. Slot 0 is always absent. */
typedef uint64_t te_slots; /* A bit for each. */

typedef struct {
  te_dtype dtype; /* Of its gradient and, if a node writes it, of its value. */
  bool wants_gradient, is_output;
  bool column_major; /* Of the gradient of a weight that is alone in its GEMM. */
  bool is_replayed;  /* te_plan_replay gives its value. */
} te_slot_spec;

/* A cast to the node's own type, without a format, keeps an operand in high precision. */
typedef struct {
  te_dtype element;
  te_format format;
} te_cast;

typedef struct {
  te_cast a, b;
} te_casts;

typedef struct {
  te_casts forward;         /* x and w */
  te_casts input_gradient;  /* dy and w^T */
  te_casts weight_gradient; /* dy^T and x^T */
} te_recipe;

typedef enum { TE_NO_NORM = 0, TE_RMS_NORM, TE_LAYER_NORM } te_norm_kind;

/* (x - mean) * rstd * (weight + weight_offset) + bias over the last axis. An RMS norm has no mean.
 *
 * A modulated norm has a weight [G, K], and any bias likewise. The tokens then come in G equal runs, such as
 * samples, and each run has its own row of both. The norms of a rotary embedding are never modulated. */
typedef struct {
  te_norm_kind kind;
  te_slot weight, bias;
  float eps, weight_offset;
} te_norm_spec;

/* x weight^T + bias + lora_factor * (x * lora_mask) lora_a^T lora_b^T. */
typedef struct {
  te_slot weight;
  /* Optional, float32. The weight is then FP8 already, in blocks of 128x128 unless the node says `precast`.
   * All weights of one GEMM have a scale, or none has. */
  te_slot scale;
  te_slot bias;
  te_slot lora_a, lora_b; /* [rank, K] and [N, rank], for each matrix of the weight. */
  te_slot lora_mask;      /* uint8 [M, K]: what dropout keeps. */
  float lora_factor;
} te_dense_spec;

typedef enum {
  TE_LINEAR = 0,     /* x [M, K] by a weight [N, K], with a bias and a history. */
  TE_BATCHED_LINEAR, /* x [B, M, K] by a weight [B, N, K], with a bias [B, N]. */
  TE_GROUPED_LINEAR, /* x [M, K] by a weight [G, N, K], with a bias [G, N]. `index` has the G group sizes. */
  /* The sum of each token's experts, weighted by `probs` [M, top_k] and named by `index` likewise. Each is a
   * gated MLP of weights [E, 2I, K] and [E, K, I], with LoRA but no bias or mask. */
  TE_EXPERTS,
  /* residual + norm(x) times up to three layers, as one GEMM. Its result is one output, or is cut into one
   * for each layer or, for a lone layer, each of `widths`. With a residual there is one. */
  TE_PROJECTIONS,
  TE_MLP,       /* residual + down(activation(that GEMM's result)). */
  TE_GATED_MLP, /* The same, but the first half of that result is the gate, and the second multiplies it. */
  TE_NORMALIZE, /* residual + norm(x). */
  /* Rotates x and `k`, each [M, heads, channels] after its norm, into an output each. The first R channels
   * become x * cos + rotate(x) * sin, where rotate takes a pair (a, b) to (-b, a). Tokens go through the rows
   * of the tables [B, S, R] as often as it takes. With a `head_dim`, inputs are [M, heads * head_dim].
   * Without tables, only the norms apply. */
  TE_ROTARY,
  /* residual + x * mask * factor * gate. The mask is uint8 [M, K], and the gate [G, K], as a modulated norm's
   * weight. Both are optional. */
  TE_GATED_RESIDUAL,
  TE_NODE_KINDS
} te_node_kind;

/* What is computed again for backward, and so is not saved. Each level includes those before it. */
typedef enum {
  TE_RECOMPUTE_NONE = 0,
  TE_RECOMPUTE_CAST, /* Q(x^T), for projections and MLPs whose x is alive anyway. */
  /* Every activation. Forward saves only its records: amaxes, mean and rstd, the routing, and LoRA's x A^T.
   * te_plan_replay makes the rest. All nodes of a plan have at least this level, or none has. */
  TE_RECOMPUTE_GEMMS,
  TE_RECOMPUTE_LORA /* x A^T too. */
} te_recompute;

enum { TE_DOWN = 3, TE_NODE_LAYERS, TE_RANK_STEP = 8 };

/* Only x, `k`, `probs` and `residual` may be written by a node, or be read more than once in a plan. */
/* NOLINTNEXTLINE(clang-analyzer-optin.performance.Padding): it grows only at its end. */
typedef struct {
  size_t size;
  te_node_kind kind;
  te_slot x, k, probs, residual, index, cos, sin;
  te_slot outputs[3];
  te_dtype dtype; /* Of the GEMMs' results. */
  int64_t widths[3];
  te_dense_spec layers[TE_NODE_LAYERS]; /* Those of the first GEMM, and at TE_DOWN the down projection. */
  te_norm_spec norms[2];                /* Of x and of `k`. */
  /* Delayed scaling, for each GEMM: three rows, each as in te_history_args. The first is for x and the last
   * for dy, and backward adds to them. The weight is always measured, so the middle one is left alone. */
  te_slot histories[2];
  int margin; /* This and `most_recent` are those of te_history_args. */
  te_activation activation;
  te_recipe recipe;
  te_recompute recompute;
  int ranks[2];        /* For each GEMM: the sum of its LoRA ranks, each in whole TE_RANK_STEPs. */
  bool precast[2];     /* For each GEMM: FP8 weights are the recipe's cast of w^T, of all of them joined. */
  bool measures_again; /* Backward measures the weights afresh, so their amaxes are not saved. */
  bool interleaved;    /* Rotary pairs are (2i, 2i + 1), and not (i, i + R / 2). */
  bool most_recent;
  int64_t head_dim;
  te_slot gate, mask; /* These and `factor` are a gated residual's. */
  float factor;
} te_node;

typedef struct te_plan te_plan;

/* Checks and copies the nodes, which are in the order in which they run. The one function that allocates. */
te_status te_plan_create(const te_slot_spec slots[TE_MAX_SLOTS], const te_node *nodes, int count,
                         te_plan **plan);
void te_plan_destroy(te_plan *plan);

/* What a slot's view stands for, in a caller whose tensors have more axes. */
typedef enum {
  TE_MATRICES = 0, /* Itself. */
  TE_ROWS,         /* [..., K] as one matrix. */
  TE_HEADS,        /* [..., heads, channels] as a matrix for each token. */
  TE_HEADS_FIRST   /* The same, but the caller may show it as [B, heads, S, channels]. */
} te_slot_form;

/* The results of one pass: `value_count` values, and then `buffer_count` buffers of bytes for backward. */
typedef struct {
  int value_count, buffer_count;
  te_slots values[TE_MAX_SLOTS]; /* The slots that each value holds side by side, in their node's order. */
} te_pass_layout;

typedef struct {
  int slot_count; /* One more than the highest that a node names. */
  te_slots inputs, histories;
  te_slots saved;                 /* What backward reads, besides the histories. */
  te_pass_layout forward, replay; /* Backward takes the buffers of both, in this order. */
  uint64_t freed_buffers;         /* A bit for each that backward may free early. */
  te_slot_form forms[TE_MAX_SLOTS];
  te_slot roots[TE_MAX_SLOTS]; /* The input whose tokens each slot has. */
} te_plan_layout;

const te_plan_layout *te_plan_layout_of(const te_plan *plan);

typedef struct {
  int64_t matrices; /* The batch, the groups or the experts; else 1. */
  int64_t tokens, width;
  int64_t inner, top_k; /* Of MLPs and experts. */
  int64_t features;     /* Of all its outputs. Only a replay's buffers depend on it. */
} te_node_sizes;

enum { TE_SAVED_PARTS = 4 };

/* Buffers have room for a whole number of steps of this many tokens. */
int64_t te_token_step(te_node_kind kind);

/* The bytes of each part that a node saves, or -1. The first parts of all nodes add up to the first buffer,
 * and each other is a buffer of its own. They are affine in each size, with the tokens counted in steps, so
 * that a compiler can extend them to symbolic sizes. That does not hold from TE_RECOMPUTE_GEMMS on. */
te_status te_plan_saved_bytes(const te_plan *plan, int node, te_node_sizes sizes,
                              int64_t bytes[TE_SAVED_PARTS]);

/* Both functions take the context's `user`. */
typedef struct {
  /* Sets the data of result `index`, aligned as scratch is, or returns false. `like` is a slot whose value or
   * gradient it holds, or 0 for a buffer. */
  bool (*alloc_result)(void *user, int index, te_slot like, te_tensor *view);
  /* Optional. The call has queued its last use of this scratch, or of this saved buffer. */
  void (*free)(void *user, const void *memory);
} te_allocator;

typedef struct {
  size_t size;
  const te_tensor *tensors; /* One for each slot, of which only the inputs are read. */
  te_allocator allocator;
} te_forward_args;

/* `config` may be NULL. Its `accumulate` is ignored. */
te_status te_plan_forward(const te_context *context, const te_plan *plan, const te_forward_args *args,
                          const te_gemm_config *config);

/* Bytes whose layout only the plan knows, 16-byte aligned. */
typedef struct {
  void *data;
  int64_t bytes;
} te_buffer;

/* For a plan from TE_RECOMPUTE_GEMMS on, between forward and backward. From forward's inputs and its one
 * buffer, if it gave any, this makes the saved slots, the `is_replayed` ones, and the other buffers. It runs
 * only the GEMMs that those need, measures no amax that forward has noted, and casts a weight for backward
 * too. */
te_status te_plan_replay(const te_context *context, const te_plan *plan, const te_forward_args *args,
                         te_buffer records, const te_gemm_config *config);

/* Each array but `buffers` has an entry for each of the layout's `slot_count`. */
typedef struct {
  size_t size;
  const te_tensor *tensors; /* The saved slots and the histories. Other inputs need only their shapes. */
  /* The given gradients, of any slots that want one and are no parameters. That of an input is added to what
   * the plan finds for it. One for a layer's weight is instead added to in place. */
  const te_tensor *gradients;
  const te_buffer *buffers;
  bool frees_saved; /* Backward will not run again, so it passes `freed_buffers` to the allocator's `free`. */
  te_allocator allocator;
} te_backward_args;

te_status te_plan_backward(const te_context *context, const te_plan *plan, const te_backward_args *args,
                           const te_gemm_config *config);

/* Where a backward leaves the inputs' gradients. One that no given gradient reaches has none. */
typedef struct {
  bool runs; /* Otherwise there is nothing to compute, and te_plan_backward need not be called. */
  int result_count;
  struct {
    te_slot like;
    te_dtype dtype;
    te_slots parts; /* If not 0, its first axis is cut into one part for the rows of each of these weights. */
  } results[TE_MAX_SLOTS];
  struct {
    int result;       /* Or -1. */
    te_slot part;     /* The weight whose part of that result it is, if the result has parts. */
    te_slot given;    /* If not 0, it is the very gradient that was given for this slot. */
  } of[TE_MAX_SLOTS]; /* Valid up to the layout's `slot_count`. */
} te_gradient_map;

te_status te_plan_gradients(const te_plan *plan, te_slots given, te_gradient_map *map);

/* ---- Routing ----
 *
 * T tokens, each with S slots: one per expert in a mask, top-K in a list of ids. Whatever values the tensors
 * hold, no function in this section reads or writes out of bounds. */

enum { TE_MAX_EXPERTS = 65536 }; /* Of a list of ids. */

/* Gives each routed slot a row: by expert, then by token, then by slot. Any output may be absent. */
typedef struct {
  size_t size;
  te_tensor routing; /* A mask [T, experts] (uint8, int32 or int64), non-zero where routed; or ids [T, K]. */
  bool by_index;     /* `routing` holds ids (int32 or int64); those outside [0, experts) are dropped. */
  int64_t experts;   /* Always given. */
  int64_t capacity;  /* Rows from this one on are dropped; 0 is no limit. */
  te_tensor map;     /* Output, opaque: dense int32 [T + 1, S, 2], 8-byte aligned. */
  te_tensor counts;  /* Output, dense int32 [experts]: the routed slots, whatever the capacity. */
  te_tensor row_token; /* Output, dense int32 [T * K]: each row's token, or -1. Needs `by_index` and `map`. */
} te_route_args;

te_status te_route(const te_context *context, const te_route_args *args);

/* Where each token's rows lie in a tensor of M rows. A row past that tensor's end counts as dropped. */
typedef struct {
  te_tensor entries;     /* The `map` of te_route. */
  te_tensor pad_offsets; /* Optional, for a mask: int64 [S], not decreasing, added to each expert's rows. */
} te_row_map;

typedef struct {
  size_t size;
  te_row_map map;
  te_tensor input, out;
  te_tensor weights; /* Optional, [T, S] of any floating type; te_unpermute only. */
} te_move_args;

/* Copies each token of `input` [T, H] to its rows of `out` [M, H], and zeroes the other rows. Takes FP8. */
te_status te_permute(const te_context *context, const te_move_args *args);

/* out [T, H] = the weighted sum of each token's rows of `input` [M, H], in float32 and in slot order. */
te_status te_unpermute(const te_context *context, const te_move_args *args);

/* From one value per slot [T, S] to one per row [M], and back; zero elsewhere. The types may differ. */
te_status te_permute_probs(const te_context *context, const te_move_args *args);
te_status te_unpermute_probs(const te_context *context, const te_move_args *args);

/* The gradients of a weighted te_unpermute. Either output may be absent. */
typedef struct {
  size_t size;
  te_row_map map;
  te_tensor gradient;         /* [T, H]. */
  te_tensor input;            /* [M, H]; needed only for weights_gradient. */
  te_tensor weights;          /* [T, S]. */
  te_tensor input_gradient;   /* Output [M, H]; zero in rows that no token owns. */
  te_tensor weights_gradient; /* Output [T, S]; zero in slots without a row. */
} te_unpermute_gradient_args;

te_status te_unpermute_gradient(const te_context *context, const te_unpermute_gradient_args *args);

/* Reorders `rows` rows in chunks: output chunk i is input chunk sorted_index[i]. A negative size counts as 0,
 * chunks are cut off at `rows`, and an index that is out of range or seen before names an empty chunk. */
typedef struct {
  size_t size;
  te_tensor split_sizes, sorted_index; /* int32 or int64 [chunks]. */
  int64_t rows;
  te_tensor source; /* Output, dense int32 [rows]: the input row of each output row, or -1. */
  te_tensor target; /* Output, likewise: the output row of each input row. */
} te_chunk_args;

te_status te_order_chunks(const te_context *context, const te_chunk_args *args);

/* Fails unless the sizes split `rows` and the indices are a permutation. Reads both on the host, so it needs
 * the CPU back end. Either may be absent, and the outputs are ignored. */
te_status te_check_chunks(const te_context *context, const te_chunk_args *args);

/* out[r] = input[index[r]], or zeros if there is no such row. `index` is dense int32. Takes FP8. */
te_status te_take_rows(const te_context *context, const te_tensor *input, const te_tensor *index,
                       const te_tensor *out);

/* ---- Which code ran ---- */

typedef enum {
  TE_PATH_GEMM_CPU = 0,
  TE_PATH_GEMM_CUBLASLT,
  TE_PATH_GEMM_SM90,
  TE_PATH_GEMM_DEQUANTIZED,
  TE_PATH_GEMM_PORTABLE,
  TE_PATH_GEMM_FLOAT32,     /* A dequantized GEMM needed float32 operands, so no tensor cores. */
  TE_PATH_REALIGNED,        /* An operand was copied because it was strided or not 16-byte aligned. */
  TE_PATH_QUANTIZE_GENERAL, /* A CUDA quantize with a block that is not tuned. */
  TE_PATH_ELEMENTWISE,      /* A CUDA norm, rotation, gate or AdamW moved single, unaligned elements. */
  TE_PATH_GEMM_THIN,        /* A 16-bit GEMM with a side of a LoRA rank ran in its own kernel. */
  TE_PATH_COUNT
} te_path;

const char *te_path_name(te_path path);
uint64_t te_path_count(te_path path); /* Calls in this process so far. */

/* Why a GPU first had to dequantize an FP8 GEMM in this process, or NULL if none has. */
const char *te_first_emulation(void);

#ifdef __cplusplus
}
#endif
#endif
