// Consecutive elements of a tensor whose floating type is known only at run time: a chunk of them, or a
// single one where rows are not aligned. Loading is apart from converting, so that several loads can be in
// flight.
#pragma once

#include "cuda/common/elements.cuh"

namespace te {

template <int kCount>
struct Floats {
  float values[kCount];

  __device__ float &operator[](int i) { return values[i]; }
  __device__ float operator[](int i) const { return values[i]; }
};

template <int kCount>
struct Piece;

// Each `load` gives zeros unless it is `valid`.
template <>
struct Piece<1> {
  float value;

  static __device__ Piece load(const te_tensor &t, int64_t offset, bool valid) {
    return {valid ? load_float(t, offset) : 0.0F};
  }

  static __device__ void store(const te_tensor &t, int64_t offset, const Floats<1> &floats) {
    store_float(t, offset, floats[0]);
  }

  __device__ Floats<1> floats(te_dtype) const { return {value}; }
};

template <>
struct Piece<kChunk> {
  uint4 low, high;

  static __device__ Piece load(const te_tensor &t, int64_t offset, bool valid) {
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

// Zeros if the tensor is absent, too.
template <int kCount>
__device__ __forceinline__ Floats<kCount> load_floats(const te_tensor &t, int64_t offset, bool valid) {
  return Piece<kCount>::load(t, offset, valid && te_present(&t)).floats(t.dtype);
}

// Brings an element of a tensor, if there is one, into L2.
__device__ __forceinline__ void prefetch(const te_tensor &t, int64_t offset) {
  const uint16_t *address = static_cast<const uint16_t *>(t.data) + (offset << (t.dtype == TE_F32));
  if (te_present(&t)) asm volatile("prefetch.global.L2 [%0];" ::"l"(address));
}

// A norm's gain, with its offset, and its shift.
template <int kCount>
struct Affine {
  Floats<kCount> gain, shift;
};

template <int kCount>
__device__ __forceinline__ Floats<kCount> load_gain(const te_norm &norm, int64_t column, bool valid) {
  Floats<kCount> gain = load_floats<kCount>(norm.gain, column * norm.gain.stride[2], valid);
#pragma unroll
  for (float &each : gain.values) each += te_present(&norm.gain) ? norm.gain_offset : 1.0F;
  return gain;
}

template <int kCount>
__device__ __forceinline__ Affine<kCount> load_affine(const te_norm &norm, int64_t column, bool valid) {
  return {load_gain<kCount>(norm, column, valid),
          load_floats<kCount>(norm.shift, column * norm.shift.stride[2], valid)};
}

__device__ __forceinline__ te_moments load_moments(const void *moments, int64_t row, bool valid) {
  return bit_cast<te_moments>(valid ? static_cast<const float2 *>(moments)[row] : float2{});
}

}  // namespace te
