// Stands in for src/moe_comm/csrc/network.cuh, as the worst network that NVSHMEM's rules allow.
//
// One put in four is delivered at once. Any other spoils its destination at once, and is delivered
// only after its own flag has been polled for a while; its source is read then. So puts arrive in
// any order, and never if nothing waits for them. A put from outside the heap is dropped.
#pragma once

#include <nvshmem.h>
#include <nvshmemx.h>

#include <cstdio>

namespace moe_comm::network {

// A flag has a line to itself. A put that is under way is kept in the rest of it.
struct Line {
  uint64_t flag;
  uint64_t posted;
  int64_t to;  // From the flag, as `from` is.
  int64_t from;
  uint64_t bytes;
  int64_t sender;
};

__device__ inline uint32_t mix(uint64_t seed) { return (seed * 0x9E3779B97F4A7C15ull) >> 40; }

__device__ inline void put(char* to, const char* from, size_t bytes, uint64_t* flag, uint64_t value,
                           int pe) {
  const int me = nvshmem_my_pe();
  if (!nvshmem_ptr(from, me) || !nvshmem_ptr(from + (bytes ? bytes - 1 : 0), me)) {
    if (threadIdx.x == 0) printf("rank %d put from outside the symmetric heap\n", me);
    return;
  }
  if (mix(mix(value) + me * 64 + pe) % 4 == 0) {
    nvshmemx_putmem_signal_block(to, from, bytes, flag, value, NVSHMEM_SIGNAL_SET, pe);
    return;
  }
  auto* spoiled = static_cast<uint64_t*>(nvshmem_ptr(to, pe));
  for (size_t i = threadIdx.x; i < bytes / sizeof(uint64_t); i += blockDim.x) spoiled[i] = ~0ull;
  __syncthreads();
  if (threadIdx.x == 0) {
    volatile Line* line = static_cast<Line*>(nvshmem_ptr(flag, pe));
    line->to = to - reinterpret_cast<char*>(flag);
    line->from = from - reinterpret_cast<char*>(flag);
    line->bytes = bytes;
    line->sender = me;
    __threadfence_system();
    line->posted = value;
  }
}

__device__ inline bool reached(uint64_t* flag, uint64_t value) {
  volatile Line* line = reinterpret_cast<Line*>(flag);
  const uint64_t posted = line->posted;
  if (line->flag < value && posted >= value && mix(clock64() + threadIdx.x) % 8 == 0) {
    __threadfence_system();
    char* base = reinterpret_cast<char*>(flag);
    auto* to = reinterpret_cast<uint4*>(base + line->to);
    const auto* from = static_cast<const uint4*>(nvshmem_ptr(base + line->from, line->sender));
    constexpr int kBatch = 8;  // Messages are whole lines.
    for (size_t i = 0, end = line->bytes / sizeof(uint4); i < end; i += kBatch) {
      uint4 values[kBatch];
      for (int n = 0; n < kBatch; ++n) values[n] = __ldcv(from + i + n);
      for (int n = 0; n < kBatch; ++n) to[i + n] = values[n];
    }
    __threadfence_system();
    line->flag = posted;
  }
  return nvshmem_uint64_test(flag, NVSHMEM_CMP_GE, value);
}

}  // namespace moe_comm::network
