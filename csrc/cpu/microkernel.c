/* The register tile of the CPU product: rows of two vectors, the widest that the processor has. */
#include <string.h>

#include "cpu/cpu.h"

#define DEFINE_MICROKERNEL(name, rows, lanes)                                                          \
  static void name(int64_t depth, const float *a, const float *b, float *c, int64_t c_pitch) {         \
    typedef float vector __attribute__((vector_size((lanes) * sizeof(float)), aligned(4), may_alias)); \
    vector sums[rows][2];                                                                              \
    memset(sums, 0, sizeof sums);                                                                      \
    for (int64_t k = 0; k < depth; k++) {                                                              \
      const vector left = ((const vector *)b)[2 * k];                                                  \
      const vector right = ((const vector *)b)[2 * k + 1];                                             \
      for (int row = 0; row < (rows); row++) {                                                         \
        sums[row][0] += a[k * (rows) + row] * left;                                                    \
        sums[row][1] += a[k * (rows) + row] * right;                                                   \
      }                                                                                                \
    }                                                                                                  \
    for (int row = 0; row < (rows); row++) {                                                           \
      ((vector *)(c + row * c_pitch))[0] += sums[row][0];                                              \
      ((vector *)(c + row * c_pitch))[1] += sums[row][1];                                              \
    }                                                                                                  \
  }

DEFINE_MICROKERNEL(multiply_128, 6, 4)

#ifdef __x86_64__
__attribute__((target("avx2,fma"))) DEFINE_MICROKERNEL(multiply_256, 6, 8) __attribute__((target("avx512f")))
DEFINE_MICROKERNEL(multiply_512, 12, 16)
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
