// Rotary embedding of queries and keys in one launch, with their norms. A thread takes two pieces of one
// head, which hold whole pairs. The threads of a head that has a norm are neighbours in a warp.
#include "cuda/norm/partials.cuh"

namespace te {
namespace {

constexpr int kThreads = 256;
constexpr int kSummingBlocksPerMultiprocessor = 4;

struct PartPlan {
  unsigned lanes;  // Threads to a head.
  unsigned blocks;
  Partials partials;
};

// Blocks are dealt out to the parts in order.
struct Job {
  te_rotary_args args;
  PartPlan plans[TE_ROTATED];
};

template <int kCount>
struct Pair {
  Floats<kCount> sides[2];

  __device__ float &operator[](int i) { return sides[i / kCount][i % kCount]; }
  __device__ float operator[](int i) const { return sides[i / kCount][i % kCount]; }
};

// What a thread takes of each head.
struct Share {
  int channels[2];
  bool exists[2];
  bool rotates;
};

template <int kCount>
__device__ __forceinline__ Share share_of(const te_rotary_args &args, int width, int lane) {
  const int half = args.cos.shape[2] / 2;
  const bool rotates = lane * kCount < half;
  const bool apart = rotates && !args.interleaved;
  const int first = apart ? lane * kCount : 2 * lane * kCount;
  const int second = first + (apart ? half : kCount);
  return {{first, second}, {first < width, second < width}, rotates};
}

template <int kCount>
__device__ __forceinline__ Pair<kCount> load_pair(const te_tensor &t, int64_t row, const Share &share,
                                                  bool valid) {
  const auto first = Piece<kCount>::load(t, row + share.channels[0] * t.stride[2], valid && share.exists[0]);
  const auto second = Piece<kCount>::load(t, row + share.channels[1] * t.stride[2], valid && share.exists[1]);
  return {first.floats(t.dtype), second.floats(t.dtype)};
}

// Backward is the transpose of forward's 2x2 matrix.
template <bool kBackward, int kDistance, int kCount>
__device__ __forceinline__ Pair<kCount> turned(const Pair<kCount> &x, const Pair<kCount> &cos,
                                               const Pair<kCount> &sin) {
  Pair<kCount> y;
#pragma unroll
  for (int i = 0; i < 2 * kCount; i++) {
    const int signed_by = kBackward ? i ^ kDistance : i;
    y[i] = x[i] * cos[i] + (signed_by & kDistance ? 1.0F : -1.0F) * x[i ^ kDistance] * sin[signed_by];
  }
  return y;
}

template <bool kBackward, int kCount>
__device__ __forceinline__ Pair<kCount> rotated(const te_rotary_args &args, unsigned token,
                                                const Share &share, const Pair<kCount> &x) {
  const unsigned positions = args.cos.shape[1];
  const unsigned sequence = token / positions % static_cast<unsigned>(args.cos.shape[0]);
  const auto cos =
      load_pair<kCount>(args.cos, te_offset(&args.cos, sequence, token % positions, 0), share, true);
  const auto sin =
      load_pair<kCount>(args.sin, te_offset(&args.sin, sequence, token % positions, 0), share, true);
  return args.interleaved ? turned<kBackward, 1>(x, cos, sin) : turned<kBackward, kCount>(x, cos, sin);
}

// A head of which each of `lanes` threads has a share. All lanes of a warp must call its functions.
template <int kCount>
struct Normed {
  const te_norm &norm;
  const Share &share;
  int lanes, width;

  template <typename Term>
  __device__ __forceinline__ float mean(const Term &term) const {
    float sum = 0.0F;
#pragma unroll
    for (int i = 0; i < 2 * kCount; i++) sum += share.exists[i / kCount] ? term(i) : 0.0F;
    return sum_over_lanes(sum, lanes) / static_cast<float>(width);
  }

  // Normalises x without gain and shift, and returns the inverse deviation.
  __device__ __forceinline__ float standardise(Pair<kCount> &x) const {
    const float centre = norm.kind == TE_LAYER_NORM ? mean([&](int i) { return x[i]; }) : 0.0F;
    const float inverse =
        1.0F / sqrtf(mean([&](int i) { return (x[i] - centre) * (x[i] - centre); }) + norm.epsilon);
#pragma unroll
    for (int i = 0; i < 2 * kCount; i++) x[i] = (x[i] - centre) * inverse;
    return inverse;
  }

  __device__ __forceinline__ void forward(Pair<kCount> &x) const {
    standardise(x);
#pragma unroll
    for (int side = 0; side < 2; side++) {
      const Affine<kCount> affine = load_affine<kCount>(norm, share.channels[side], share.exists[side]);
#pragma unroll
      for (int i = 0; i < kCount; i++) x.sides[side][i] = x.sides[side][i] * affine.gain[i] + affine.shift[i];
    }
  }

  // Replaces dy by dx. A head that is not `live` adds nothing to the sums.
  __device__ __forceinline__ void backward(Pair<kCount> x, bool live, Pair<kCount> &dy, Pair<kCount> &d_gain,
                                           Pair<kCount> &d_shift) const {
    const float inverse = standardise(x);
    const Pair<kCount> gain{load_gain<kCount>(norm, share.channels[0], share.exists[0]),
                            load_gain<kCount>(norm, share.channels[1], share.exists[1])};
#pragma unroll
    for (int i = 0; i < 2 * kCount; i++) {
      d_gain[i] += live ? dy[i] * x[i] : 0.0F;
      d_shift[i] += dy[i];
      dy[i] *= gain[i];
    }
    const float plain = norm.kind == TE_LAYER_NORM ? mean([&](int i) { return dy[i]; }) : 0.0F;
    const float weighted = mean([&](int i) { return dy[i] * x[i]; });
#pragma unroll
    for (int i = 0; i < 2 * kCount; i++) dy[i] = inverse * (dy[i] - plain - x[i] * weighted);
  }
};

template <int kCount>
__device__ __forceinline__ void store_pair(const te_tensor &t, int64_t row, const Share &share,
                                           const Pair<kCount> &pair) {
#pragma unroll
  for (int side = 0; side < 2; side++) {
    if (share.exists[side]) Piece<kCount>::store(t, row + share.channels[side], pair.sides[side]);
  }
}

// Only a backward with norms goes round its loop, and there a thread keeps its share.
template <int kCount, bool kBackward, bool kNorms>
__global__ void __launch_bounds__(kThreads, kBackward &&kNorms ? 2 : 3)
    rotate_heads(const __grid_constant__ Job job) {
  const int which = blockIdx.x >= job.plans[0].blocks;
  const unsigned block = blockIdx.x - which * job.plans[0].blocks;
  const te_heads &part = job.args.parts[which];
  const PartPlan &plan = job.plans[which];
  const unsigned heads = part.input.shape[1], all_heads = part.input.shape[0] * heads;
  const int width = part.input.shape[2];
  const Share share = share_of<kCount>(job.args, width, (block * kThreads + threadIdx.x) % plan.lanes);
  const Normed<kCount> normed{part.norm, share, static_cast<int>(plan.lanes), width};
  Pair<kCount> d_gain{}, d_shift{};
  for (unsigned first = block * kThreads; first < all_heads * plan.lanes; first += plan.blocks * kThreads) {
    const unsigned index = (first + threadIdx.x) / plan.lanes, token = index / heads, head = index % heads;
    const bool live = index < all_heads;
    Pair<kCount> values = load_pair<kCount>(part.input, te_offset(&part.input, token, head, 0), share, live);
    Pair<kCount> x;
    if (kNorms && kBackward)
      x = load_pair<kCount>(part.x, te_offset(&part.x, token, head, 0), share, live && part.norm.kind);
    if (kNorms && !kBackward && part.norm.kind) normed.forward(values);
    if (live && share.rotates) values = rotated<kBackward>(job.args, token, share, values);
    if (kNorms && kBackward && part.norm.kind) normed.backward(x, live, values, d_gain, d_shift);
    if (live && te_present(&part.out)) store_pair(part.out, int64_t{index} * width, share, values);
  }
  if constexpr (kNorms && kBackward) {
#pragma unroll
    for (int side = 0; side < 2; side++) {
      store_partial<kThreads>(plan.partials.gain, block, width, share.channels[side], plan.lanes,
                              d_gain.sides[side]);
      store_partial<kThreads>(plan.partials.shift, block, width, share.channels[side], plan.lanes,
                              d_shift.sides[side]);
    }
  }
}

bool is_chunked(const te_rotary_args &args, const te_heads &part) {
  return args.cos.shape[2] % (2 * kChunk) == 0 && part.input.shape[2] % (2 * kChunk) == 0 &&
         are_chunked(
             {&args.cos, &args.sin, &part.input, &part.out, &part.x, &part.norm.gain, &part.norm.shift});
}

bool is_chunked(const te_rotary_args &args) {
  return is_chunked(args, args.parts[0]) && is_chunked(args, args.parts[1]);
}

int64_t count_shares(const te_heads &part, bool chunked) {
  return te_ceil_div(part.input.shape[2], chunked ? 2 * kChunk : 2);
}

te_status plan_part(const te_context *context, const te_heads &part, bool chunked, bool backward,
                    PartPlan *plan) {
  int64_t lanes = part.norm.kind ? 1 : count_shares(part, chunked);
  while (lanes < count_shares(part, chunked)) lanes *= 2;
  const int64_t threads = part.input.shape[0] * part.input.shape[1] * lanes;
  if (threads > INT32_MAX || part.input.shape[2] > INT32_MAX / 2)
    return TE_FAIL(TE_UNSUPPORTED, "too many heads to rotate in one call");
  const int64_t most = backward && part.norm.kind
                           ? kSummingBlocksPerMultiprocessor * te_cuda_device(context).multiprocessors
                           : INT32_MAX;
  plan->lanes = lanes;
  plan->blocks = te_min(te_ceil_div(threads, kThreads), most);
  return lend_partials(context, part.gradients, plan->blocks, &plan->partials);
}

template <int kCount>
auto kernel_for(bool backward, bool norms) {
  if (backward) return norms ? rotate_heads<kCount, true, true> : rotate_heads<kCount, true, false>;
  return norms ? rotate_heads<kCount, false, true> : rotate_heads<kCount, false, false>;
}

}  // namespace
}  // namespace te

bool te_cuda_fuses_head_norm(const te_rotary_args *args, const te_heads *heads) {
  return te::count_shares(*heads, te::is_chunked(*args)) <= te::kWarp;
}

te_status te_cuda_rotate(const te_context *context, const te_rotary_args *args) {
  using namespace te;
  const bool chunked = is_chunked(*args);
  const bool norms = args->parts[0].norm.kind || args->parts[1].norm.kind;
  Job job{*args, {}};
  for (int i = 0; i < TE_ROTATED; i++)
    TE_TRY(plan_part(context, args->parts[i], chunked, args->backward, &job.plans[i]));
  if (!chunked) te_count_path(TE_PATH_ELEMENTWISE);
  const auto kernel =
      chunked ? kernel_for<kChunk>(args->backward, norms) : kernel_for<1>(args->backward, norms);
  kernel<<<job.plans[0].blocks + job.plans[1].blocks, kThreads, 0, te_cuda_stream(context)>>>(job);
  TE_TRY(te_cuda_launched("rotate_heads"));
  for (int i = 0; i < TE_ROTATED; i++)
    TE_TRY(sum_partials(context, job.plans[i].partials, job.plans[i].blocks, args->parts[i].gradients));
  return te_ok();
}
