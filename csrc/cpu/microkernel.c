/* The register tile of the CPU product: six rows by two vectors, at the widest vector the processor has. */
#include <string.h>

#include "cpu/cpu.h"

enum { ROWS = 6 };

#define DEFINE_MICROKERNEL(name, lanes)                                                                \
  static void name(int64_t depth, const float *a, const float *b, float *c, int64_t c_pitch) {         \
    typedef float vector __attribute__((vector_size((lanes) * sizeof(float)), aligned(4), may_alias)); \
    vector sums[ROWS][2];                                                                              \
    memset(sums, 0, sizeof sums);                                                                      \
    for (int64_t k = 0; k < depth; k++) {                                                              \
      const vector left = ((const vector *)b)[2 * k];                                                  \
      const vector right = ((const vector *)b)[2 * k + 1];                                             \
      for (int row = 0; row < ROWS; row++) {                                                           \
        sums[row][0] += a[k * ROWS + row] * left;                                                      \
        sums[row][1] += a[k * ROWS + row] * right;                                                     \
      }                                                                                                \
    }                                                                                                  \
    for (int row = 0; row < ROWS; row++) {                                                             \
      ((vector *)(c + row * c_pitch))[0] += sums[row][0];                                              \
      ((vector *)(c + row * c_pitch))[1] += sums[row][1];                                              \
    }                                                                                                  \
  }

DEFINE_MICROKERNEL(multiply_128, 4)

#ifdef __x86_64__
__attribute__((target("avx2,fma"))) DEFINE_MICROKERNEL(multiply_256, 8) __attribute__((target("avx512f")))
DEFINE_MICROKERNEL(multiply_512, 16)
#endif

    te_microkernel te_cpu_microkernel(void) {
#ifdef __x86_64__
  if (__builtin_cpu_supports("avx512f")) return (te_microkernel){ROWS, 32, multiply_512};
  if (__builtin_cpu_supports("avx2") && __builtin_cpu_supports("fma")) {
    return (te_microkernel){ROWS, 16, multiply_256};
  }
#endif
  return (te_microkernel){ROWS, 8, multiply_128};
}
