// Many tensors in one launch. Their table travels in the kernel's arguments, so it needs no copy to the
// device, and a CUDA graph keeps it.
#pragma once

#include "cuda/common/pdl.cuh"

namespace te {

constexpr int kTableLength = 500;  // Arguments may take 32,764 bytes, and the largest entry has 64.
constexpr int kVectorBytes = 16;

// Each block of the launch takes one tile of one entry.
template <typename Entry>
struct Table {
  int count = 0;
  unsigned tiles = 0;
  unsigned first_tile[kTableLength];
  Entry entries[kTableLength];

  bool is_full() const { return count == kTableLength; }

  void add(const Entry &entry, int64_t entry_tiles) {
    first_tile[count] = tiles;
    entries[count++] = entry;
    tiles += static_cast<unsigned>(entry_tiles);
  }

  void clear() { count = tiles = 0; }

  // The last entry that starts at or before the tile. One without tiles loses the tie.
  __device__ int find(unsigned tile) const {
    int low = 0;
    for (int length = count; length > 1; length -= length / 2) {
      if (first_tile[low + length / 2] <= tile) low += length / 2;
    }
    return low;
  }
};

inline bool is_vector_aligned(const te_tensor &t) {
  return reinterpret_cast<uintptr_t>(t.data) % kVectorBytes == 0;
}

// Consecutive elements that move in accesses of up to 16 bytes. They must be aligned to that size.
template <typename T, int kCount>
struct alignas(kCount * sizeof(T) < kVectorBytes ? kCount * sizeof(T) : kVectorBytes) Vector {
  uint32_t words[kCount / Word<T>::kElements];

  __device__ float operator[](int i) const {
    return Word<T>::get(words[i / Word<T>::kElements], i % Word<T>::kElements);
  }
};

template <typename T>
struct Vector<T, 1> {
  T element;

  __device__ float operator[](int) const { return static_cast<float>(element); }
};

template <int kCount, typename T>
__device__ __forceinline__ Vector<T, kCount> load_vector(const T *address) {
  return *reinterpret_cast<const Vector<T, kCount> *>(address);
}

}  // namespace te
