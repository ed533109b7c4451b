// What the kernels that work flags share.
#pragma once

#include "ptx.cuh"
#include "signals.h"

namespace moe_comm {

__device__ inline uint64_t* moved(uint64_t* flag, int64_t lines) {
  return flag + lines * (kLine / int64_t{sizeof(uint64_t)});
}

__device__ inline void report_timeout(const Reports& reports) {
  ptx::fence_system();  // The host finds the whole list of ranks once it sees this.
  ptx::store_relaxed(reports.timeout, 1);
}

}  // namespace moe_comm
