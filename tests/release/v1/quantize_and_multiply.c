/* Quantizes two matrices to FP8 and multiplies them, with neither torch nor a GPU:
 *
 *     cc -std=c11 -O2 -Icsrc examples/quantize_and_multiply.c $(find csrc/core csrc/cpu -name '*.c') -lm */
#include <math.h>
#include <stdio.h>
#include <stdlib.h>

#include "core/te.h"

enum { M = 24, N = 40, K = 256, BLOCK = 128, ALIGNMENT = 64 };

/* The core allocates nothing. It borrows scratch, which the caller may reclaim after each call. */
typedef struct {
  _Alignas(ALIGNMENT) unsigned char bytes[1 << 20];
  size_t used;
} arena;

static void *lend(void *user, size_t bytes) {
  arena *memory = user;
  if (bytes > sizeof memory->bytes - memory->used) return NULL;
  void *start = memory->bytes + memory->used;
  memory->used += (bytes + ALIGNMENT - 1) / ALIGNMENT * ALIGNMENT;
  return start;
}

static void require(te_status status) {
  if (status.code == TE_OK) return;
  (void)fprintf(stderr, "%s\n", status.message);
  exit(EXIT_FAILURE);
}

/* E4M3 with one scale for each BLOCK values of a row. */
static te_quantized quantize(const te_context *context, void *values, int64_t rows, void *data,
                             void *scales) {
  const te_quantize_args args = {.size = sizeof args,
                                 .input = te_matrix(values, TE_F32, rows, K),
                                 .format = {.block_rows = 1, .block_columns = BLOCK},
                                 .data = te_matrix(data, TE_E4M3, rows, K),
                                 .scale = te_matrix(scales, TE_F32, rows, K / BLOCK)};
  require(te_quantize(context, &args));
  return (te_quantized){args.data, args.scale, args.format};
}

static double relative_error(const float *a, const float *b, const float *product) {
  double error = 0, norm = 0;
  for (int i = 0; i < M * N; i++) {
    double exact = 0;
    for (int k = 0; k < K; k++) exact += (double)a[i / N * K + k] * b[i % N * K + k];
    error += (product[i] - exact) * (product[i] - exact);
    norm += exact * exact;
  }
  return sqrt(error / norm);
}

int main(void) {
  static float a[M * K], b[N * K], a_scales[M * K / BLOCK], b_scales[N * K / BLOCK], product[M * N];
  static uint8_t a_data[M * K], b_data[N * K];
  static arena memory;
  for (int i = 0; i < M * K; i++) a[i] = sinf((float)i * (float)i);
  for (int i = 0; i < N * K; i++) b[i] = 100 * cosf((float)i * (float)i / 3);

  const te_context context = {
      .size = sizeof context, .backend = te_cpu_backend(), .scratch = lend, .user = &memory};
  const te_gemm_args args = {.size = sizeof args,
                             .a = quantize(&context, a, M, a_data, a_scales),
                             .b = quantize(&context, b, N, b_data, b_scales),
                             .out = te_matrix(product, TE_F32, M, N)};
  require(te_gemm(&context, &args, NULL));

  const double error = relative_error(a, b, product);
  printf("a * b^T in FP8 is within %.1f%% of the exact product\n", 100 * error);
  return error < 0.05 ? EXIT_SUCCESS : EXIT_FAILURE;
}
