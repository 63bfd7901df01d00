// Pieces: consecutive elements of a floating tensor. Kernels are written once for all three kinds. Loading is
// apart from converting, so that several loads can be in flight, and gives zeros unless it is `valid`.
#pragma once

#include <type_traits>

#include "cuda/common/elements.cuh"

namespace te {

template <int kCount>
struct Floats {
  float values[kCount];

  __device__ float &operator[](int i) { return values[i]; }
  __device__ float operator[](int i) const { return values[i]; }
};

// For rows that are not aligned.
struct Single {
  static constexpr int kCount = 1;
  float value;

  static __device__ Single load(const te_tensor &t, int64_t offset, bool valid) {
    return {valid ? load_float(t, offset) : 0.0F};
  }

  static __device__ void store(const te_tensor &t, int64_t offset, const Floats<1> &floats) {
    store_float(t, offset, floats[0]);
  }

  __device__ Floats<1> floats(te_dtype) const { return {value}; }
};

// Its type is known only at run time.
struct AnyChunk {
  static constexpr int kCount = kChunk;
  uint4 low, high;

  static __device__ AnyChunk load(const te_tensor &t, int64_t offset, bool valid) {
    const bool wide = t.dtype == TE_F32;
    const uint4 *address =
        reinterpret_cast<const uint4 *>(static_cast<const uint16_t *>(t.data) + (offset << wide));
    return {valid ? address[0] : uint4{}, valid && wide ? address[1] : uint4{}};
  }

  static __device__ void store(const te_tensor &t, int64_t offset, const Floats<kChunk> &floats) {
    if (t.dtype == TE_F32) return store_as<float>(t, offset, floats);
    if (t.dtype == TE_BF16) return store_as<__nv_bfloat16>(t, offset, floats);
    store_as<__half>(t, offset, floats);
  }

  __device__ Floats<kChunk> floats(te_dtype dtype) const {
    if (dtype == TE_F32) return bit_cast<Floats<kChunk>>(*this);
    return dtype == TE_BF16 ? widened<__nv_bfloat16>() : widened<__half>();
  }

 private:
  template <typename T>
  static __device__ void store_as(const te_tensor &t, int64_t offset, const Floats<kChunk> &floats) {
    Chunk<T>::of(floats.values).store(static_cast<T *>(t.data) + offset);
  }

  template <typename T>
  __device__ Floats<kChunk> widened() const {
    const auto chunk = bit_cast<Chunk<T>>(low);
    Floats<kChunk> floats;
#pragma unroll
    for (int i = 0; i < kChunk; i++) floats[i] = chunk[i];
    return floats;
  }
};

// For a call whose tensors are all bfloat16: half the registers, and no branches.
struct Bfloat16Chunk {
  static constexpr int kCount = kChunk;
  using Packed = Chunk<__nv_bfloat16>;
  Packed packed;

  static __device__ Bfloat16Chunk load(const te_tensor &t, int64_t offset, bool valid) {
    return {Packed::load(static_cast<const __nv_bfloat16 *>(t.data) + offset, valid)};
  }

  static __device__ void store(const te_tensor &t, int64_t offset, const Floats<kChunk> &floats) {
    Packed::of(floats.values).store(static_cast<__nv_bfloat16 *>(t.data) + offset);
  }

  __device__ Floats<kChunk> floats(te_dtype) const {
    Floats<kChunk> floats;
#pragma unroll
    for (int i = 0; i < kChunk; i++) floats[i] = packed[i];
    return floats;
  }
};

template <typename Piece>
constexpr bool kIsBfloat16 = std::is_same_v<Piece, Bfloat16Chunk>;

// As many elements, for small operands whose type need not be that of the large ones.
template <typename Piece>
using OfAnyType = std::conditional_t<kIsBfloat16<Piece>, AnyChunk, Piece>;

// Of the first matrix. A chunk's elements are known to be adjacent.
template <typename Piece>
__device__ __forceinline__ int64_t piece_offset(const te_tensor &t, int64_t row, int64_t column) {
  return row * t.stride[1] + (Piece::kCount > 1 ? column : column * t.stride[2]);
}

// Zeros if the tensor is absent, too.
template <typename Piece>
__device__ __forceinline__ Piece load_piece(const te_tensor &t, int64_t row, int64_t column, bool valid) {
  return Piece::load(t, piece_offset<Piece>(t, row, column), valid && te_present(&t));
}

// Unless the tensor is absent.
template <typename Piece>
__device__ __forceinline__ void store_piece(const te_tensor &t, int64_t row, int64_t column,
                                            const Floats<Piece::kCount> &values) {
  if (te_present(&t)) Piece::store(t, piece_offset<Piece>(t, row, column), values);
}

// Brings an element of a tensor, if there is one, into L2.
__device__ __forceinline__ void prefetch(const te_tensor &t, int64_t offset) {
  const uint16_t *address = static_cast<const uint16_t *>(t.data) + (offset << (t.dtype == TE_F32));
  if (te_present(&t)) asm volatile("prefetch.global.L2 [%0];" ::"l"(address));
}

// A norm's weight, with its offset, and its bias, for one run of rows.
template <int kCount>
struct Affine {
  Floats<kCount> weight, bias;
};

template <typename Piece>
__device__ __forceinline__ Floats<Piece::kCount> load_norm_weight(const te_norm &norm, uint32_t run,
                                                                  int64_t column, bool valid) {
  auto weight = load_piece<Piece>(norm.weight, run, column, valid).floats(norm.weight.dtype);
#pragma unroll
  for (float &each : weight.values) each += te_present(&norm.weight) ? norm.weight_offset : 1.0F;
  return weight;
}

template <typename Piece>
__device__ __forceinline__ Affine<Piece::kCount> load_affine(const te_norm &norm, uint32_t run,
                                                             int64_t column, bool valid) {
  return {load_norm_weight<Piece>(norm, run, column, valid),
          load_piece<Piece>(norm.bias, run, column, valid).floats(norm.bias.dtype)};
}

__device__ __forceinline__ te_moments load_moments(const void *moments, int64_t row, bool valid) {
  return bit_cast<te_moments>(valid ? static_cast<const float2 *>(moments)[row] : float2{});
}

}  // namespace te
