/* The register tile of the CPU GEMM (rows of two vectors, the widest that the processor has), and the
 * layout that it reads. */
#include <string.h>

#include "cpu/cpu.h"

#define DEFINE_MICROKERNEL(name, rows, lanes, attributes)                                                \
  _Static_assert((rows) >= 4 && (rows) <= TE_MAX_PANEL_ROWS, "packing cannot lay out a's panels");       \
  _Static_assert((lanes) >= 2 && 2 * (lanes) <= TE_MAX_PANEL_ROWS, "packing cannot lay out b's panels"); \
  __attribute__(attributes) static void name(int64_t depth, const float *a, const float *b, float *c,    \
                                             int64_t c_pitch) {                                          \
    typedef float vector __attribute__((vector_size((lanes) * sizeof(float)), aligned(4), may_alias));   \
    vector sums[rows][2];                                                                                \
    memset(sums, 0, sizeof sums);                                                                        \
    _Pragma("GCC unroll 4") for (int64_t k = 0; k < depth; k++) {                                        \
      const vector left = ((const vector *)b)[2 * k];                                                    \
      const vector right = ((const vector *)b)[2 * k + 1];                                               \
      for (int row = 0; row < (rows); row++) {                                                           \
        sums[row][0] += a[k * (rows) + row] * left;                                                      \
        sums[row][1] += a[k * (rows) + row] * right;                                                     \
      }                                                                                                  \
    }                                                                                                    \
    for (int row = 0; row < (rows); row++) {                                                             \
      ((vector *)(c + row * c_pitch))[0] += sums[row][0];                                                \
      ((vector *)(c + row * c_pitch))[1] += sums[row][1];                                                \
    }                                                                                                    \
  }

DEFINE_MICROKERNEL(multiply_128, 6, 4, ())
#ifdef __x86_64__
DEFINE_MICROKERNEL(multiply_256, 6, 8, (target("avx2,fma")))
DEFINE_MICROKERNEL(multiply_512, 12, 16, (target("avx512f")))
#endif

te_microkernel te_cpu_microkernel(void) {
#ifdef __x86_64__
  if (__builtin_cpu_supports("avx512f")) return (te_microkernel){12, 32, multiply_512};
  if (__builtin_cpu_supports("avx2") && __builtin_cpu_supports("fma")) {
    return (te_microkernel){6, 16, multiply_256};
  }
#endif
  return (te_microkernel){6, 8, multiply_128};
}

typedef float quad __attribute__((vector_size(4 * sizeof(float)), aligned(4), may_alias));

/* In two steps of pairs, which compile to eight shuffles. */
static void transpose_4x4(const float *source, float *target, int64_t target_pitch) {
  quad rows[4];
  for (int64_t i = 0; i < 4; i++) rows[i] = *(const quad *)(source + i * TE_PACK_SPAN);
  const quad low01 = {rows[0][0], rows[1][0], rows[0][1], rows[1][1]};
  const quad low23 = {rows[2][0], rows[3][0], rows[2][1], rows[3][1]};
  const quad high01 = {rows[0][2], rows[1][2], rows[0][3], rows[1][3]};
  const quad high23 = {rows[2][2], rows[3][2], rows[2][3], rows[3][3]};
  *(quad *)target = (quad){low01[0], low01[1], low23[0], low23[1]};
  *(quad *)(target + target_pitch) = (quad){low01[2], low01[3], low23[2], low23[3]};
  *(quad *)(target + 2 * target_pitch) = (quad){high01[0], high01[1], high23[0], high23[1]};
  *(quad *)(target + 3 * target_pitch) = (quad){high01[2], high01[3], high23[2], high23[3]};
}

void te_cpu_interleave(const float *values, int64_t lanes, int64_t count, float *packed) {
  int64_t k = 0;
  for (; k + 4 <= count; k += 4) {
    for (int64_t next = 0; next < lanes; next += 4) {
      const int64_t lane = te_min(next, lanes - 4); /* The last four may overlap the four before. */
      transpose_4x4(values + lane * TE_PACK_SPAN + k, packed + k * lanes + lane, lanes);
    }
  }
  for (; k < count; k++) {
    for (int64_t lane = 0; lane < lanes; lane++) packed[k * lanes + lane] = values[lane * TE_PACK_SPAN + k];
  }
}
