// A relay reads each message that arrives, and writes it back where it is.
//
// CUDA may promise what a NIC wrote only to the GPU that received it. Once that GPU has written the
// bytes itself, its fence and flag make them visible to the node's other GPUs, like any other
// write.
#pragma once

#include "flags.cuh"
#include "rdma.h"

namespace moe_comm {

// What the waiting block and the rewriting ones tell each other about one message.
struct Rewrite {
  const Network& n;
  uint64_t message;

  // Column 0 is the waiting block's: that the message from `distance` is here, or for distance 0
  // that the wait is over. Each other block's says that it has rewritten its part.
  __device__ uint64_t* word(int distance, int block) const {
    return n.rewrites + distance * (1 + n.rewriters) + block;
  }
  __device__ void set(int distance) const {
    ptx::store_release_gpu(word(distance, blockIdx.x), message + 1);
  }
  __device__ bool is_set(int distance, int block) const {
    return ptx::load_acquire_gpu(word(distance, block)) == message + 1;
  }

  __device__ bool is_done(int distance) const {
    for (int block = 1; block <= n.rewriters; ++block) {
      if (!is_set(distance, block)) return false;
    }
    return true;
  }

  // Sizes are bounded by the slot, since after a fault a head may hold anything.
  __device__ void rewrite_part(const RdmaStep& step, char* origin, int64_t slot_bytes,
                               int distance) const {
    const uint32_t* head = reinterpret_cast<uint32_t*>(origin) - step.head_words;
    const int64_t rows = step.counts ? uint32_t(step.counts[distance]) : __ldcg(head);
    const int64_t words =
        step.counts ? 0 : step.head_words + rows + int64_t(__ldcg(head + 1)) * step.record_words;
    const int64_t front = min((4 * words + kLine - 1) / kLine * kLine, n.front_room);
    const int64_t bytes = front + min(rows * step.row_bytes, slot_bytes - n.front_room);

    constexpr int kInFlight = 4;
    auto* cells = reinterpret_cast<uint4*>(origin - front);
    const int64_t count = bytes / sizeof(uint4), stride = n.rewriters * blockDim.x;
    unsigned mine = 0;
    for (int64_t at = (blockIdx.x - 1) * blockDim.x + threadIdx.x; at < count;
         at += kInFlight * stride) {
      uint4 values[kInFlight];
      for (int i = 0; i < kInFlight; ++i) {
        if (at + i * stride < count) values[i] = __ldcg(cells + at + i * stride);
      }
      for (int i = 0; i < kInFlight; ++i) {
        if (at + i * stride < count) __stcg(cells + at + i * stride, values[i]), ++mine;
      }
    }
    mine = __reduce_add_sync(~0u, mine);
    if (mine && threadIdx.x % warpSize == 0) ptx::add_relaxed(n.rewritten, mine * sizeof(uint4));
  }

  // A block's work: its part of each message, as they arrive. The waiting block's deadline ends it.
  __device__ void run(const RdmaStep& step, char* first_slot, int64_t slot_bytes) const {
    __shared__ int next;
    while (true) {
      if (threadIdx.x == 0) next = 0;
      if (__syncthreads_or(threadIdx.x == 0 && is_set(0, 0))) return;
      for (int distance = 1 + threadIdx.x; distance < n.nodes; distance += blockDim.x) {
        if (is_set(distance, 0) && !is_set(distance, blockIdx.x)) atomicMax(&next, distance);
      }
      __syncthreads();
      const int distance = next;
      if (distance) {
        rewrite_part(step, first_slot + (n.nodes - 1 + distance) * slot_bytes, slot_bytes,
                     distance);
      }
      __syncthreads();
      if (distance && threadIdx.x == 0) set(distance);
    }
  }
};

}  // namespace moe_comm
