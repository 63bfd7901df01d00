// A gated residual, or its backward. A block takes a warp's width of a few rows that share their gate, and
// leaves its own sums of the gate's gradient. With a gate for each row, those need no summing.
#include "cuda/common/pdl.cuh"
#include "cuda/norm/partials.cuh"

namespace te {
namespace {

constexpr int kWarps = 8, kRowsInFlight = 4, kBlockRows = kWarps * kRowsInFlight;

struct Job {
  te_residual_args args;
  int64_t run_length;  // With a gate for each row, all rows are one run.
  unsigned stripes, run_blocks;
  bool is_per_row;
  float *partials;
};

template <typename Piece>
struct Operands {
  Piece input, addend, x;
  uint2 mask;
};

template <typename Piece>
__device__ __forceinline__ uint2 load_mask(const te_tensor &mask, int64_t row, int64_t column, bool valid) {
  if (!valid || !te_present(&mask)) return {~0U, ~0U};
  const uint8_t *address = static_cast<const uint8_t *>(mask.data) + piece_offset<Piece>(mask, row, column);
  return Piece::kCount > 1 ? *reinterpret_cast<const uint2 *>(address) : uint2{*address, 0};
}

template <typename Piece>
__device__ __forceinline__ Floats<Piece::kCount> load_gate(const te_tensor &gate, int64_t row, int64_t column,
                                                           bool valid) {
  auto values = load_piece<OfAnyType<Piece>>(gate, row, column, valid).floats(gate.dtype);
#pragma unroll
  for (float &value : values.values) value = te_present(&gate) ? value : 1.0F;
  return values;
}

// Returns the row's terms of the gate's gradient.
template <typename Piece>
__device__ __forceinline__ Floats<Piece::kCount> gate_piece(const te_residual_args &args, int64_t row,
                                                            int64_t column, const Operands<Piece> &operands,
                                                            const Floats<Piece::kCount> &gate) {
  const auto input = operands.input.floats(args.input.dtype);
  auto out = operands.addend.floats(args.addend.dtype), terms = operands.x.floats(args.x.dtype);
#pragma unroll
  for (int i = 0; i < Piece::kCount; i++) {
    const bool is_kept = (i < 4 ? operands.mask.x : operands.mask.y) & 0xffU << i % 4 * 8;
    const float kept = input[i] * (is_kept ? args.factor : 0.0F);
    out[i] += kept * gate[i];
    terms[i] *= kept;
  }
  if (te_present(&args.out)) Piece::store(args.out, piece_offset<Piece>(args.out, row, column), out);
  return terms;
}

template <typename Piece>
__global__ void __launch_bounds__(kWarps *kWarp) gate_residual(const __grid_constant__ Job job) {
  const te_residual_args &args = job.args;
  const unsigned block = blockIdx.x / job.stripes, run = block / job.run_blocks;
  const int64_t column = (int64_t{blockIdx.x % job.stripes} * kWarp + threadIdx.x) * Piece::kCount;
  const int64_t first = run * job.run_length + int64_t{block % job.run_blocks} * kBlockRows + threadIdx.y;
  const int64_t end = column < args.input.shape[2] ? (run + 1) * job.run_length : 0;
  Operands<Piece> operands[kRowsInFlight];
  Floats<Piece::kCount> sums{};
  pdl_wait();
#pragma unroll
  for (int k = 0; k < kRowsInFlight; k++) {
    const int64_t row = first + k * kWarps;
    operands[k] = {load_piece<Piece>(args.input, row, column, row < end),
                   load_piece<Piece>(args.addend, row, column, row < end),
                   load_piece<Piece>(args.x, row, column, row < end),
                   load_mask<Piece>(args.mask, row, column, row < end)};
  }
  auto gate = load_gate<Piece>(args.gate, run, column, first < end && !job.is_per_row);
#pragma unroll
  for (int k = 0; k < kRowsInFlight; k++) {
    const int64_t row = first + k * kWarps;
    if (row >= end) break;
    if (job.is_per_row) gate = load_gate<Piece>(args.gate, row, column, true);
    const auto terms = gate_piece(args, row, column, operands[k], gate);
    if (job.is_per_row) store_piece<OfAnyType<Piece>>(args.gate_gradient, row, column, terms);
#pragma unroll
    for (int i = 0; i < Piece::kCount; i++) sums[i] += terms[i];
  }
  store_partial<kWarps * kWarp>(job.partials, block, args.input.shape[2], column, kWarp, sums);
}

}  // namespace
}  // namespace te

te_status te_cuda_gate_residual(const te_context *context, const te_residual_args *args) {
  using namespace te;
  const int64_t rows = args->input.shape[1], columns = args->input.shape[2];
  const Tensors tensors{&args->input, &args->addend, &args->out, &args->x};
  const bool chunked = are_chunked(tensors) && are_chunked({&args->gate, &args->gate_gradient}) &&
                       (!te_present(&args->mask) || te_rows_aligned(&args->mask, kChunk));
  const bool is_per_row = te_present(&args->gate) && args->gate.shape[1] == rows;
  const int64_t runs = te_present(&args->gate) && !is_per_row ? args->gate.shape[1] : 1;
  const int64_t stripes = te_ceil_div(columns, chunked ? kWarp * kChunk : kWarp);
  const int64_t run_blocks = te_max(te_ceil_div(rows / runs, kBlockRows), 1);
  if (stripes * runs * run_blocks > INT32_MAX)
    return TE_FAIL(TE_UNSUPPORTED, "too many rows to gate at once");
  const te_norm_gradients gradients{is_per_row ? te_tensor{} : args->gate_gradient, {}};
  Partials partials;
  TE_TRY(alloc_partials(context, gradients, runs * run_blocks, &partials));
  const Job job{*args,      rows / runs,    static_cast<unsigned>(stripes), static_cast<unsigned>(run_blocks),
                is_per_row, partials.weight};
  const unsigned blocks = stripes * runs * run_blocks;
  TE_TRY(with_piece(chunked, are_bfloat16(tensors), [&](auto piece) {
    return launch_pdl(context, "gate_residual", gate_residual<decltype(piece)>, {blocks, dim3(kWarp, kWarps)},
                      job);
  }));
  return sum_partials(context, partials, run_blocks, gradients);
}
