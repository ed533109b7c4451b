// A call's barrier, its rows out, its flags and its rows in, as one launch.
//
// Between two kernels, a GEMM that is waiting takes the SMs, and the second kernel then waits for
// that GEMM. This one keeps its SMs from the first row to the last. It needs SM90 or later.
#pragma once

#include "copy.h"
#include "signals.h"

namespace moe_comm {

enum Move { kNoMove, kCopy, kSum };

// A step, and then the rows that waited for it. Those are aligned to 16 bytes.
struct Half {
  Step step;  // The first half's is left out if it has no barrier.
  int move;
  Copy copy;
  Sum sum;
};

struct Chain {
  unsigned* counters;  // [8], which are zero between launches.
  Half halves[2];
};

class ChainKernel {
 public:
  ChainKernel(const Signals& signals, int sms);

  void run(const Chain& job, cudaStream_t stream) const;

 private:
  Signals signals_;
  int sms_;
  int buffer_bytes_;
};

}  // namespace moe_comm
