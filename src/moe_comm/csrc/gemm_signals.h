// A wait for the counters of a GEMM on another stream (compat/gemm_signals.py).
#pragma once

#include "signals.h"

namespace moe_comm {

struct GemmSignals {
  const unsigned* signals;
  int64_t expert_stride;
  int64_t block_stride;
  const int* counts;  // Each expert's rows.
  int experts;
  int block_rows;
  unsigned threshold;
  int64_t timeout_ns;
  uint64_t* silent;  // [R]: after a timeout all are masked, so that no rank is sent those rows.
  int ranks;
  Reports reports;
};

void await_blocks(const GemmSignals& job, cudaStream_t stream);

// Loads the kernel now. Later that might have to wait for the GEMM.
void prepare_gemm_signals();

}  // namespace moe_comm
