/* Element types, views and block shapes. */
#include "core/backend.h"

const te_dtype_traits *te_traits(te_dtype dtype) {
  static const te_dtype_traits traits[TE_DTYPE_COUNT + 1] = {
      [TE_NONE] = {"absent", 0},
      [TE_F32] = {"float32", 4},
      [TE_BF16] = {"bfloat16", 2},
      [TE_F16] = {"float16", 2},
      [TE_E4M3] = {"float8_e4m3fn", 1},
      [TE_E5M2] = {"float8_e5m2", 1},
      [TE_E8M0] = {"float8_e8m0", 1},
      [TE_U8] = {"uint8", 1},
      [TE_I32] = {"int32", 4},
      [TE_I64] = {"int64", 8},
      [TE_DTYPE_COUNT] = {"of an unsupported type", 0}};
  return &traits[(unsigned)dtype < TE_DTYPE_COUNT ? dtype : TE_DTYPE_COUNT];
}

te_tensor te_matrix(void *data, te_dtype dtype, int64_t rows, int64_t columns) {
  return (te_tensor){data, dtype, {1, rows, columns}, {0, columns, 1}};
}

void *te_address(const te_tensor *t, int64_t batch, int64_t row, int64_t column) {
  if (!t->data) return NULL;
  return (char *)t->data + te_offset(t, batch, row, column) * te_traits(t->dtype)->bytes;
}

/* Each group, and the tail, ends in at most one partial tile. */
int64_t te_group_tiles(int64_t count, int64_t rows) { return rows / TE_TILE + count + 1; }

te_block_class te_classify_block(te_format format) {
  const int64_t rows = format.block_rows;
  const int64_t columns = format.block_columns;
  if (rows == 0 && columns == 0) return TE_BLOCK_MATRIX;
  if (rows == 1 && columns == 0) return TE_BLOCK_ROW;
  if (rows == 1 && columns == TE_TILE) return TE_BLOCK_1X128;
  if (rows == 1 && columns == 32) return TE_BLOCK_1X32;
  if (rows == TE_TILE && columns == TE_TILE) return TE_BLOCK_128X128;
  return TE_BLOCK_GENERAL;
}

te_scale_layout te_scale_layout_of(te_format format) {
  const te_block_class block = te_classify_block(format);
  return (te_scale_layout){block == TE_BLOCK_1X128, block == TE_BLOCK_128X128 ? 4 : 1};
}
