/* Mixture-of-experts routing: T tokens, each with S slots (one per expert in a mask, top-K in a list of ids).
 *
 * Whatever values the tensors hold, no function here reads or writes out of bounds. */
#ifndef TE_ROUTING_H
#define TE_ROUTING_H

#include "core/te.h"

#ifdef __cplusplus
extern "C" {
#endif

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

#ifdef __cplusplus
}
#endif
#endif
