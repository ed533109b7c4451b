// Kernels that follow the counters of a GEMM on another stream (compat/gemm_signals.py).
#pragma once

#include "copy.h"
#include "signals.h"

namespace moe_comm {

// A block of an expert's rows is written once its counter has reached the threshold.
struct GemmSignals {
  const unsigned* signals;
  int64_t expert_stride;
  int64_t block_stride;
  const int* counts;  // Each expert's rows.
  int experts;
  int block_rows;
  unsigned threshold;
};

// After a timeout all ranks are masked, so that none is told of those rows.
struct Patience {
  int64_t timeout_ns;
  uint64_t* silent;  // [R]
  int ranks;
  Reports reports;
};

// Waits for all blocks.
void await_blocks(const GemmSignals& job, const Patience& patience, cudaStream_t stream);

// Loads the kernel now. Later that might have to wait for the GEMM.
void prepare_gemm_signals();

// The fields of `RecvMaps` that list each token's rows.
struct Entries {
  int* num_valid;
  int* rows;
  int* slots;
};

// A push with a row for each slot, from the batched layout. Rows are aligned to 16 bytes.
struct PushFinished {
  GemmSignals gemm;
  Plane y;
  Side inboxes;  // A token's slot s is row `row_map[token] * fan + s`.
  const int* bounds;
  Entries all;
  Entries unsent;
  int expert_rows;
  int row_bytes;
  int fan;
  int blocks;  // The SMs that the GEMM leaves free.
};

// Waits for all blocks, and meanwhile pushes those that are written. It lists the rows that are
// left, for a push that has the whole GPU.
class PushFinishedKernel {
 public:
  explicit PushFinishedKernel(const Signals& signals);

  void run(const PushFinished& job, cudaStream_t stream) const;

 private:
  Patience patience_;
};

}  // namespace moe_comm
