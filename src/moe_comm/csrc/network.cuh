// All of NVSHMEM's device API that moe_comm uses. The tests put a hostile network in its place.
//
// There is no fence and no quiet: on IBGDA both visit every queue pair, and neither returns if a
// peer has died. Each put has a flag of its own, and a source is reused only after an answer from
// its destination has shown that it arrived.
#pragma once

#include <nvshmem.h>
#include <nvshmemx.h>

namespace moe_comm::network {

// Called by a whole block. Sets `pe`'s copy of `flag` once the bytes are there.
__device__ inline void put(char* to, const char* from, size_t bytes, uint64_t* flag, uint64_t value,
                           int pe) {
  if (bytes) {
    nvshmemx_putmem_signal_nbi_block(to, from, bytes, flag, value, NVSHMEM_SIGNAL_SET, pe);
  } else if (threadIdx.x == 0) {
    nvshmemx_signal_op(flag, value, NVSHMEM_SIGNAL_SET, pe);
  }
}

// Unlike a plain load, a successful test makes the put's bytes visible. Before NVSHMEM 3.7 it makes
// no flush for IBGDA, so cluster/network.py keeps that from the GPUs and NICs that need one.
__device__ inline bool reached(uint64_t* flag, uint64_t value) {
  return nvshmem_uint64_test(flag, NVSHMEM_CMP_GE, value);
}

}  // namespace moe_comm::network
