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

template <typename Job>
__device__ int items_of(const Job& job) {
  return job.bounds ? job.bounds[1] - job.bounds[0] : job.most;
}

// Which part of a job a block does, and with how many of its warps.
struct Share {
  unsigned number;
  unsigned shares;
  unsigned warps;

  __device__ static Share by_block() { return {blockIdx.x, gridDim.x, blockDim.x / kWarp}; }
};

// This warp's run of pieces: `count` of them, from piece `first_piece` of item `first_item`.
//
// SMs get unequal parts of the bandwidth. So a large job is cut into short runs, and a warp that
// has finished one draws the next from a counter. Every run is followed by one draw, and the last
// of those returns the counter to zero.
class Run {
 public:
  int first_item;
  int first_piece;
  int count;  // Zero once none is left.

  // `job` is a `Copy` or a `Sum`. A run that is drawn has at most `longest` pieces.
  template <typename Job>
  __device__ Run(const Share& share, const Job& job, int pieces, int longest)
      : draws_(job.draws),
        by_peer_(job.bounds),
        begin_(job.bounds ? job.bounds[0] : 0),
        pieces_(pieces),
        total_(unsigned(items_of(job)) * pieces),
        warps_(share.shares * share.warps),
        turns_(ceil_div(total_, warps_ * longest)) {
    if (!draws_ || turns_ < kFewestTurns) turns_ = 1;
    // Neighbours are on different SMs, so that the warps with one piece more are spread evenly.
    take(threadIdx.x / kWarp * share.shares + share.number);
    if (!count) advance();
  }

  // The whole warp calls it.
  __device__ void advance() {
    for (count = 0; turns_ > 1 && !count;) {
      const unsigned runs = warps_ * turns_;
      const unsigned drawn = threadIdx.x % kWarp ? 0 : atomicInc(draws_, runs - 1);
      const unsigned number = warps_ + __shfl_sync(~0u, drawn, 0);
      if (number >= runs) return;
      take(number);
    }
  }

 private:
  static constexpr unsigned kFewestTurns = 4;
  unsigned* draws_;
  bool by_peer_;
  int begin_, pieces_;
  unsigned total_, warps_, turns_;

  // Received items are ordered by peer. Each turn's runs are spread over all of them, which keeps
  // every peer's link busy.
  __device__ void take(unsigned number) {
    const unsigned runs = warps_ * turns_;
    const unsigned at = by_peer_ ? number % warps_ * turns_ + number / warps_ : number;
    const unsigned first = total_ / runs * at + min(at, total_ % runs);
    count = total_ / runs + (at < total_ % runs);
    first_item = begin_ + first / pieces_;
    first_piece = first % pieces_;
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
