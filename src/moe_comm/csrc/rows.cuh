// How the kernels of copy.h find rows, and share them out among warps.
#pragma once

#include "copy.h"
#include "launch.cuh"
#include "ptx.cuh"
#include "signals.h"

namespace moe_comm {

constexpr int kWarp = 32;
constexpr int kMostWarps = 32;
constexpr int kVector = sizeof(uint4);
constexpr int kStep = kWarp * kVector;  // The bytes that a warp loads in one instruction.

template <typename T>
__host__ __device__ constexpr T ceil_div(T n, int d) {
  return (n + d - 1) / d;
}

__device__ inline char* row_in(const Plane& plane, int row) {
  const int group = plane.group_rows ? row / plane.group_rows : 0;
  return plane.base + group * plane.group_stride +
         (row - group * plane.group_rows) * plane.row_stride;
}

// Where a row is, for either plane.
struct Spot {
  int row;
  int64_t shift;

  __device__ Spot(const Side& side, int64_t position) {
    row = side.row_map ? side.row_map[position] : int(position);
    const int peer = side.peers ? side.peers[position] : 0;
    shift = side.table && peer >= 0 ? side.table[peer] * kLine : 0;
    if (peer < 0) row = -1;
  }

  __device__ bool exists() const { return row >= 0; }

  __device__ char* in(const Plane& plane) const { return row_in(plane, row) + shift; }
};

// Which part of a job a block does, and with how many of its warps.
struct Share {
  unsigned number;
  unsigned shares;
  unsigned warps;

  __device__ static Share by_block() { return {blockIdx.x, gridDim.x, blockDim.x / kWarp}; }
};

// This warp's run of pieces: `count` of them, from piece `first_piece` of item `first_item`.
// Items are ordered by peer, so runs keep every peer's link busy at once.
struct Run {
  int first_item;
  int first_piece;
  int count;

  __device__ Run(const Share& share, int begin, int end, int pieces) {
    const unsigned total = unsigned(end - begin) * pieces;
    const unsigned warps = share.shares * share.warps;
    // Neighbours are on different SMs, so that the warps with one piece more are spread evenly.
    const unsigned me = threadIdx.x / kWarp * share.shares + share.number;
    const unsigned first = total / warps * me + min(me, total % warps);
    count = total / warps + (me < total % warps);
    first_item = begin + first / pieces;
    first_piece = first % pieces;
  }
};

#if __CUDA_ARCH__ >= 900

// The mbarrier on which a warp waits for its TMA loads.
struct Loads {
  uint32_t barrier;
  uint32_t parity = 0;

  __device__ Loads() {
    __shared__ uint64_t barriers[kMostWarps];
    barrier = ptx::shared_address(barriers + threadIdx.x / kWarp);
    if (threadIdx.x % kWarp == 0) ptx::barrier_init(barrier, kWarp);
  }
};

#endif

// Lets a kernel have all of an SM's shared memory, and returns the bytes that it may ask for.
template <typename Kernel>
int reserve_shared(Kernel kernel) {
  const cudaFuncAttributes attributes = load(kernel);
  if (attributes.ptxVersion < 90) return 0;
  int device, bytes;
  check(cudaGetDevice(&device), "cudaGetDevice");
  check(cudaDeviceGetAttribute(&bytes, cudaDevAttrMaxSharedMemoryPerBlockOptin, device),
        "reading the size of shared memory");
  bytes -= int(attributes.sharedSizeBytes);
  check(cudaFuncSetAttribute(kernel, cudaFuncAttributeMaxDynamicSharedMemorySize, bytes),
        "reserving shared memory");
  return bytes;
}

}  // namespace moe_comm
