// Running sums over a block's threads.
#pragma once

#include <cstdint>
#include <cub/block/block_scan.cuh>

namespace te {

// Returns `carry` plus the values of earlier threads, and adds all values to `carry`. Starts with a barrier.
template <int kThreads>
__device__ int64_t scan_block(int64_t value, int64_t &carry) {
  using Scan = cub::BlockScan<int64_t, kThreads, cub::BLOCK_SCAN_WARP_SCANS>;
  __shared__ typename Scan::TempStorage storage;
  __syncthreads();
  int64_t ahead, total;
  Scan(storage).ExclusiveSum(value, ahead, total);
  ahead += carry;
  carry += total;
  return ahead;
}

}  // namespace te
