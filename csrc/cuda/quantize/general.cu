// Quantizing with any block shape, an element per thread: correct rather than fast.
#include "cuda/quantize/fp8_cast.cuh"
#include "cuda/quantize/plan.h"

namespace te {
namespace {

constexpr int kThreads = 256;

struct Element {
  int64_t matrix, row, column;
};

struct Job {
  te_tensor input;
  te_quantized out;
  uint32_t *cells;

  static __device__ Element element_of(const te_tensor &t, int64_t index) {
    return {index / t.shape[2] / t.shape[1], index / t.shape[2] % t.shape[1], index % t.shape[2]};
  }

  __device__ float value(Element e) const {
    return load_float(input, te_offset(&input, e.matrix, e.row, e.column));
  }

  __device__ uint32_t *cell(Element e) const {
    const te_format format = out.format;
    const int64_t row =
        e.matrix * te_block_count(input.shape[1], format.block_rows) + te_block_of(e.row, format.block_rows);
    return cells + row * te_block_count(input.shape[2], format.block_columns) +
           te_block_of(e.column, format.block_columns);
  }

  __device__ te_scaling scaling(uint32_t amax) const {
    return te_scaling_of(amax, out.data.dtype, out.format.scale);
  }
};

__device__ int64_t first_index() { return int64_t{blockIdx.x} * kThreads + threadIdx.x; }
__device__ int64_t index_step() { return int64_t{gridDim.x} * kThreads; }

__global__ void __launch_bounds__(kThreads) measure_elements(const __grid_constant__ Job job) {
  for (int64_t index = first_index(); index < te_elements(&job.input); index += index_step()) {
    const Element e = Job::element_of(job.input, index);
    atomicMax(job.cell(e), te_magnitude(job.value(e)));
  }
}

__global__ void __launch_bounds__(kThreads) cast_elements(const __grid_constant__ Job job) {
  const te_tensor &data = job.out.data;
  const te_tensor &scale = job.out.scale;
  for (int64_t index = first_index(); index < te_elements(&data); index += index_step()) {
    const Element e = Job::element_of(data, index);
    const float value =
        e.column < job.input.shape[2] ? job.value(e) * job.scaling(*job.cell(e)).multiplier : 0.0F;
    static_cast<uint8_t *>(data.data)[te_offset(&data, e.matrix, e.row, e.column)] =
        data.dtype == TE_E4M3 ? cast_four<__NV_E4M3>(value, 0, 0, 0) : cast_four<__NV_E5M2>(value, 0, 0, 0);
  }
  for (int64_t index = first_index(); index < te_elements(&scale); index += index_step()) {
    const Element e = Job::element_of(scale, index);
    te_store_scale(&scale, te_offset(&scale, e.matrix, e.row, e.column), job.scaling(job.cells[index]).scale);
  }
}

}  // namespace
}  // namespace te

te_status te_cuda_quantize_general(const te_context *context, const te_tensor *input, const te_quantized *out,
                                   uint32_t *cells) {
  using namespace te;
  const Job job{*input, *out, cells};
  const unsigned blocks = te_cuda_grid(context, te_ceil_div(te_elements(&out->data), kThreads));
  measure_elements<<<blocks, kThreads, 0, te_cuda_stream(context)>>>(job);
  cast_elements<<<blocks, kThreads, 0, te_cuda_stream(context)>>>(job);
  return te_cuda_launched("quantize_general");
}
