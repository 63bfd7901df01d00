// Rotary embedding of queries and keys in one launch, with their norms. A thread takes two pieces, which
// hold whole pairs, of a few heads of one token. The threads of a head that has a norm are neighbours in a
// warp.
#include "cuda/common/pdl.cuh"
#include "cuda/norm/partials.cuh"

namespace te {
namespace {

constexpr int kThreads = 256;
constexpr int kSummingBlocksPerMultiprocessor = 2;

// They share one read of the tables, and their loads are in flight together.
template <typename Piece, bool kSums>
constexpr int kBundledHeads = !kIsBfloat16<Piece> ? 1
                              : kSums             ? 2
                                                  : 4;

struct PartPlan {
  unsigned lanes;    // Threads to a head.
  unsigned bundles;  // Of the heads that a thread takes together, in a token.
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

// A thread's share of one row of a tensor, as it was loaded.
template <typename Piece>
struct Loaded {
  Piece sides[2];

  static __device__ Loaded of(const te_tensor &t, unsigned matrix, unsigned row, const Share &share,
                              bool valid) {
    const auto side = [&](int i) {
      return Piece::load(t, matrix * t.stride[0] + piece_offset<Piece>(t, row, share.channels[i]),
                         valid && share.exists[i]);
    };
    return {side(0), side(1)};
  }

  __device__ Pair<Piece::kCount> floats(te_dtype dtype) const {
    return {sides[0].floats(dtype), sides[1].floats(dtype)};
  }
};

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

// A token's cosines and sines.
template <typename Piece>
struct Turn {
  Loaded<Piece> cos, sin;

  static __device__ Turn of(const te_rotary_args &args, unsigned token, const Share &share, bool valid) {
    const unsigned positions = args.cos.shape[1];
    const unsigned sequence = token / positions % static_cast<unsigned>(args.cos.shape[0]);
    return {Loaded<Piece>::of(args.cos, sequence, token % positions, share, valid && share.rotates),
            Loaded<Piece>::of(args.sin, sequence, token % positions, share, valid && share.rotates)};
  }

  template <bool kBackward>
  __device__ Pair<Piece::kCount> apply(const te_rotary_args &args, const Pair<Piece::kCount> &x) const {
    const auto c = cos.floats(args.cos.dtype), s = sin.floats(args.sin.dtype);
    return args.interleaved ? turned<kBackward, 1>(x, c, s) : turned<kBackward, Piece::kCount>(x, c, s);
  }
};

// A head of which each of `lanes` threads has a share. All lanes of a warp must call its functions. The
// bfloat16 kernels take only an RMS norm without a bias. A `Table` is a piece of a table or a weight.
template <typename Piece, typename Table>
struct Normed {
  static constexpr int kCount = Piece::kCount;
  static constexpr bool kIsGeneral = !kIsBfloat16<Piece>;
  const te_norm &norm;
  const Share &share;
  int lanes;
  float inverse_width;

  __device__ __forceinline__ bool centres() const { return kIsGeneral && norm.kind == TE_LAYER_NORM; }

  template <typename Term>
  __device__ __forceinline__ float mean(const Term &term) const {
    float sum = 0.0F;
#pragma unroll
    for (int i = 0; i < 2 * kCount; i++) sum += !kIsGeneral || share.exists[i / kCount] ? term(i) : 0.0F;
    return sum_over_lanes(sum, lanes) * inverse_width;
  }

  // Normalises x without weight and bias, and returns the rstd.
  __device__ __forceinline__ float standardise(Pair<kCount> &x) const {
    const float centre = centres() ? mean([&](int i) { return x[i]; }) : 0.0F;
    const float inverse = rsqrtf(mean([&](int i) { return (x[i] - centre) * (x[i] - centre); }) + norm.eps);
#pragma unroll
    for (int i = 0; i < 2 * kCount; i++) x[i] = (x[i] - centre) * inverse;
    return inverse;
  }

  __device__ __forceinline__ void forward(Pair<kCount> &x) const {
    standardise(x);
#pragma unroll
    for (int side = 0; side < 2; side++) {
      const Affine<kCount> affine = load_affine<Table>(norm, 0, share.channels[side], share.exists[side]);
#pragma unroll
      for (int i = 0; i < kCount; i++)
        x.sides[side][i] = x.sides[side][i] * affine.weight[i] + (kIsGeneral ? affine.bias[i] : -0.0F);
    }
  }

  // Replaces dy by dx. A head that is not `live` adds nothing to the sums.
  __device__ __forceinline__ void backward(Pair<kCount> x, bool live, Pair<kCount> &dy,
                                           Pair<kCount> &d_weight, Pair<kCount> &d_bias) const {
    const float inverse = standardise(x);
    const Pair<kCount> weight{load_norm_weight<Table>(norm, 0, share.channels[0], share.exists[0]),
                              load_norm_weight<Table>(norm, 0, share.channels[1], share.exists[1])};
#pragma unroll
    for (int i = 0; i < 2 * kCount; i++) {
      d_weight[i] += live ? dy[i] * x[i] : 0.0F;
      if (kIsGeneral) d_bias[i] += dy[i];
      dy[i] *= weight[i];
    }
    const float plain = centres() ? mean([&](int i) { return dy[i]; }) : 0.0F;
    const float weighted = mean([&](int i) { return dy[i] * x[i]; });
#pragma unroll
    for (int i = 0; i < 2 * kCount; i++) dy[i] = inverse * (dy[i] - plain - x[i] * weighted);
  }
};

template <typename Piece>
__device__ __forceinline__ void store_pair(const te_tensor &t, int64_t row, const Share &share,
                                           const Pair<Piece::kCount> &pair) {
#pragma unroll
  for (int side = 0; side < 2; side++) {
    if (share.exists[side]) Piece::store(t, row + share.channels[side], pair.sides[side]);
  }
}

template <int kCount>
struct Sums {
  Pair<kCount> weight, bias;
};

template <typename Piece, typename Table, bool kBackward, bool kNorms>
__device__ __forceinline__ void rotate_bundle(const te_rotary_args &args, const te_heads &part,
                                              const Normed<Piece, Table> &normed, unsigned token,
                                              unsigned bundle, Sums<Piece::kCount> &sums) {
  constexpr int kHeads = kBundledHeads < Piece, kBackward && kNorms > ;
  const Share &share = normed.share;
  const bool norms = kNorms && part.norm.kind;
  const unsigned heads = part.input.shape[1], first = bundle * kHeads;
  const int live = token < part.input.shape[0] ? heads - first : 0;
  Loaded<Piece> inputs[kHeads], xs[kHeads];
#pragma unroll
  for (int k = 0; k < kHeads; k++) {
    inputs[k] = Loaded<Piece>::of(part.input, token, first + k, share, k < live);
    xs[k] = Loaded<Piece>::of(part.x, token, first + k, share, kBackward && norms && k < live);
  }
  const auto turn = Turn<Table>::of(args, token, share, live > 0);
#pragma unroll
  for (int k = 0; k < kHeads; k++) {
    auto values = inputs[k].floats(part.input.dtype);
    if (norms && !kBackward) normed.forward(values);
    if (share.rotates) values = turn.template apply<kBackward>(args, values);
    if (norms && kBackward)
      normed.backward(xs[k].floats(part.x.dtype), k < live, values, sums.weight, sums.bias);
    if (k < live && te_present(&part.out))
      store_pair<Piece>(part.out, int64_t{token * heads + first + k} * part.input.shape[2], share, values);
  }
}

// Only a backward with norms goes round its loop, and there a thread keeps its share.
template <typename Piece, typename Table, bool kBackward, bool kNorms>
__global__ void __launch_bounds__(kThreads, 2) rotate_heads(const __grid_constant__ Job job) {
  const int which = blockIdx.x >= job.plans[0].blocks;
  const unsigned block = blockIdx.x - which * job.plans[0].blocks;
  const te_heads &part = job.args.parts[which];
  const PartPlan &plan = job.plans[which];
  const unsigned threads = part.input.shape[0] * plan.bundles * plan.lanes;
  const int width = part.input.shape[2];
  const Share share = share_of<Piece::kCount>(job.args, width, (block * kThreads + threadIdx.x) % plan.lanes);
  const Normed<Piece, Table> normed{part.norm, share, static_cast<int>(plan.lanes),
                                    1.0F / static_cast<float>(width)};
  Sums<Piece::kCount> sums{};
  pdl_wait();
  for (unsigned first = block * kThreads; first < threads; first += plan.blocks * kThreads) {
    const unsigned index = (first + threadIdx.x) / plan.lanes;
    rotate_bundle<Piece, Table, kBackward, kNorms>(job.args, part, normed, index / plan.bundles,
                                                   index % plan.bundles, sums);
    if (!(kNorms && kBackward)) break;
  }
  if constexpr (kNorms && kBackward) {
#pragma unroll
    for (int side = 0; side < 2; side++) {
      store_partial<kThreads>(plan.partials.weight, block, width, share.channels[side], plan.lanes,
                              sums.weight.sides[side]);
      store_partial<kThreads>(plan.partials.bias, block, width, share.channels[side], plan.lanes,
                              sums.bias.sides[side]);
    }
  }
}

bool is_chunked(const te_rotary_args &args, const te_heads &part) {
  return args.cos.shape[2] % (2 * kChunk) == 0 && part.input.shape[2] % (2 * kChunk) == 0 &&
         are_chunked(
             {&args.cos, &args.sin, &part.input, &part.out, &part.x, &part.norm.weight, &part.norm.bias});
}

bool is_chunked(const te_rotary_args &args) {
  return is_chunked(args, args.parts[0]) && is_chunked(args, args.parts[1]);
}

bool suits_bfloat16(const te_heads &part) {
  return are_bfloat16({&part.input, &part.out, &part.x}) && part.norm.kind != TE_LAYER_NORM &&
         !te_present(&part.norm.bias) && !te_present(&part.gradients.bias);
}

int64_t count_shares(const te_heads &part, bool chunked) {
  return te_ceil_div(part.input.shape[2], chunked ? 2 * kChunk : 2);
}

te_status plan_part(const te_context *context, const te_heads &part, bool chunked, bool backward, int bundled,
                    PartPlan *plan) {
  const int64_t shares = count_shares(part, chunked);
  const int64_t lanes = part.norm.kind ? te_power_of_two_bucket(shares, 1) : shares;
  const int64_t bundles = te_ceil_div(part.input.shape[1], bundled);
  const int64_t threads = part.input.shape[0] * bundles * lanes;
  if (threads * bundled > INT32_MAX || part.input.shape[2] > INT32_MAX / 2)
    return TE_FAIL(TE_UNSUPPORTED, "too many heads to rotate in one call");
  const int64_t most = backward && part.norm.kind
                           ? kSummingBlocksPerMultiprocessor * te_cuda_device(context).multiprocessors
                           : INT32_MAX;
  plan->lanes = lanes;
  plan->bundles = bundles;
  plan->blocks = te_min(te_ceil_div(threads, kThreads), most);
  return alloc_partials(context, part.gradients, plan->blocks, &plan->partials);
}

template <typename Piece, typename Table, bool kBackward, bool kNorms>
te_status launch(const te_context *context, Job &job) {
  for (int i = 0; i < TE_ROTATED; i++) {
    TE_TRY(plan_part(context, job.args.parts[i], Piece::kCount > 1, kBackward, kBundledHeads < Piece,
                     kBackward && kNorms >, &job.plans[i]));
  }
  const unsigned blocks = job.plans[0].blocks + job.plans[1].blocks;
  return launch_pdl(context, "rotate_heads", rotate_heads<Piece, Table, kBackward, kNorms>,
                    {blocks, kThreads}, job);
}

template <typename Piece, typename Table>
auto launcher_for(bool backward, bool norms) {
  if (backward) return norms ? launch<Piece, Table, true, true> : launch<Piece, Table, true, false>;
  return norms ? launch<Piece, Table, false, true> : launch<Piece, Table, false, false>;
}

}  // namespace
}  // namespace te

bool te_cuda_fuses_head_norm(const te_rotary_args *args, const te_heads *heads) {
  return te::count_shares(*heads, te::is_chunked(*args)) <= te::kWarp;
}

te_status te_cuda_rotate(const te_context *context, const te_rotary_args *args) {
  using namespace te;
  const bool bfloat16 = suits_bfloat16(args->parts[0]) && suits_bfloat16(args->parts[1]);
  const bool narrow_tables =
      are_bfloat16({&args->cos, &args->sin, &args->parts[0].norm.weight, &args->parts[1].norm.weight});
  const bool norms = args->parts[0].norm.kind || args->parts[1].norm.kind;
  Job job{*args, {}};
  TE_TRY(with_piece(is_chunked(*args), bfloat16, [&](auto piece) {
    using Piece = decltype(piece);
    const auto choose = narrow_tables ? launcher_for<Piece, Piece> : launcher_for<Piece, OfAnyType<Piece>>;
    return choose(args->backward, norms)(context, job);
  }));
  for (int i = 0; i < TE_ROTATED; i++)
    TE_TRY(sum_partials(context, job.plans[i].partials, job.plans[i].blocks, args->parts[i].gradients));
  return te_ok();
}
