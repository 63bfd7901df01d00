/* What the host decides about one quantize job, and the kernels that carry it out. */
#ifndef TE_CUDA_QUANTIZE_PLAN_H
#define TE_CUDA_QUANTIZE_PLAN_H

#include "cuda/common/kernels.h"

#ifdef __cplusplus
extern "C" {
#endif

enum {
  TE_FLAT_CELLS = 128,    /* Four to each lane of a warp. */
  TE_LONGEST_ROW = 32768, /* That a thread block can hold. */
  TE_MAX_JOINED = 2       /* Plans in one launch, whose parameters must fit in 4 KiB. */
};

typedef enum {
  TE_SOURCE_PLAIN = 0, /* Also a gather, and parts. */
  TE_SOURCE_NORM,
  TE_SOURCE_GATE, /* These two also without `up`. */
  TE_SOURCE_GATE_GRADIENT
} te_source_kind;

typedef struct {
  te_quantize_args args; /* Inputs realigned: rows can be read eight elements at a time, to their end. */
  te_parts parts;        /* Likewise; they have one type, and meet on multiples of eight. */
  te_norm norm;
  te_tensor unscaled;
  te_moments *moments;
  uint16_t *slope_bound; /* As in te_quantize_job: bfloat16, row by row. */
  bool has_moments;      /* Otherwise the pass that works them out comes first. */
  te_source_kind source;
  te_extent extent;
  te_block_class block; /* A block that happens to fit in one tile is classed as that tile's. */
  uint32_t tiles;       /* matrices * row_tiles * column_tiles, of the input. */
  uint32_t row_tiles, column_tiles;
  uint32_t band;
  bool measured; /* A measuring pass came first; the cast walks backwards, into what L2 still holds. */
  bool flat;     /* The amax is the largest of TE_FLAT_CELLS cells. Unless `measured`, the cast fills them. */
  bool observes; /* The cast measures too, so its scales are written after it. */
  bool wide_rows;         /* data can be written 8 bytes at a time. */
  bool wide_columns;      /* data_t can be written 16 bytes at a time. */
  uint32_t *cells;        /* Amaxes of blocks larger than a tile: [owners], or [batch, rows]. */
  uint32_t *cells_t;      /* Per-row blocks of the transpose: [owners, columns]. */
  float *column_partials; /* [batch * row_tiles, columns]. */
  float *row_partials;    /* [column_tiles, rows]. */
  /* With one scale for `data_t`: amaxes that give each row of `data` its own, and the kind of those. */
  const uint32_t *row_amaxes;
  te_scale_kind row_scale;
} te_tile_plan;

/* Whether a joined gate gradient's halves meet inside a tile. */
bool te_cuda_gate_straddles(const te_quantize_args *args);

/* Replaces by a copy whatever of the plan's source the tiles cannot read as it is. */
te_status te_cuda_align_source(const te_context *context, te_tile_plan *plan);

te_status te_cuda_measure_tiles(const te_context *context, const te_tile_plan *plan);
te_status te_cuda_measure_activation(const te_context *context, const te_tile_plan *plan);
te_status te_cuda_write_scales(const te_context *context, const te_tile_plan *plan);

/* Whether these have a kernel of their own, as fast as each one's: bfloat16 with one scale, of which the
 * first may be normalised or activated. */
bool te_cuda_is_usual_pair(const te_tile_plan *first, const te_tile_plan *second);

/* Each is at most one launch. Several plans are such a pair, or have plain sources of one type. The first
 * takes only those that are plain, flat and `measured`. */
te_status te_cuda_measure_flat(const te_context *context, const te_tile_plan *plans, int count);
te_status te_cuda_cast_tiles(const te_context *context, const te_tile_plan *plans, int count);

/* One launch for rows with a scale each, of at most TE_LONGEST_ROW elements, a multiple of eight. A second
 * plan is plain, as wide as the first, and float32 or of the first's type. Each row's amax goes to any
 * `cells`. */
te_status te_cuda_cast_rows(const te_context *context, const te_tile_plan *plans, int count);

/* Fills in each `amax_out` from the cells of its plan's rows. The plans have equally many matrices. */
te_status te_cuda_report_row_amaxes(const te_context *context, const te_tile_plan *plans, int count);

/* One read for a measured gate gradient in E5M2, and for the columns of its activation in E4M3, whose amax is
 * trusted. Each has one scale, and wide outputs. */
te_status te_cuda_cast_activation_and_gradient(const te_context *context, const te_tile_plan *activation,
                                               const te_tile_plan *gradient);

/* In place of a cast, for outputs of a floating type. */
te_status te_cuda_store_tiles(const te_context *context, const te_tile_plan *plan);

/* Writes a joined gate gradient to dense `out`, zero past the last group, and the row weight's gradient. */
te_status te_cuda_store_gate_gradient(const te_context *context, const te_quantize_args *args,
                                      const te_tensor *out);

/* One orientation, for any block and any strides. `cells` holds a zero for each block. */
te_status te_cuda_quantize_general(const te_context *context, const te_tensor *input, const te_quantized *out,
                                   uint32_t *cells);

#ifdef __cplusplus
}
#endif
#endif
