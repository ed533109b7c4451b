#include "flags.cuh"
#include "gemm_signals.h"
#include "rows.cuh"

namespace moe_comm {
namespace {

constexpr int kNoResults = 2;  // As in formats/status.py.
constexpr int kVectorsInFlight = 8;

__device__ bool is_written(const GemmSignals& gemm, int expert, int row) {
  const int64_t at = expert * gemm.expert_stride + row / gemm.block_rows * gemm.block_stride;
  return ptx::load_acquire_gpu(gemm.signals + at) >= gemm.threshold;
}

// One warp calls it.
__device__ void await_all(const GemmSignals& gemm, const Patience& patience) {
  const Deadline deadline(patience.timeout_ns, 0);
  bool late = false;
  for (int expert = threadIdx.x; expert < gemm.experts; expert += kWarp) {
    for (int row = 0; row < gemm.counts[expert]; row += gemm.block_rows) {
      while (!late && !is_written(gemm, expert, row)) {
        late = deadline.over(patience.reports, deadline.elapsed());
      }
    }
  }
  if (!__any_sync(~0u, late)) return;
  for (int rank = threadIdx.x; rank < patience.ranks; rank += kWarp)
    patience.silent[rank] = kMasked;
  if (threadIdx.x == 0) ptx::store_relaxed(patience.reports.timeout, kNoResults);
}

__global__ void await_blocks_kernel(const GemmSignals gemm, const Patience patience) {
  await_all(gemm, patience);
}

// A whole warp calls it.
__device__ void copy_row(const char* from, char* to, int bytes) {
  for (int first = threadIdx.x % kWarp * kVector; first < bytes;
       first += kVectorsInFlight * kStep) {
    uint4 values[kVectorsInFlight];
#pragma unroll
    for (int n = 0; n < kVectorsInFlight; ++n) {
      const int at = first + n * kStep;
      if (at < bytes) values[n] = __ldcg(reinterpret_cast<const uint4*>(from + at));
    }
#pragma unroll
    for (int n = 0; n < kVectorsInFlight; ++n) {
      const int at = first + n * kStep;
      if (at < bytes) *reinterpret_cast<uint4*>(to + at) = values[n];
    }
  }
}

// A lane takes a token, and neighbouring tokens go to different warps.
struct MyTokens {
  int first;  // Of the warp.
  int mine;   // From that to this lane's.
  int step;
  int end;

  __device__ explicit MyTokens(const int* bounds) : end(bounds[1]) {
    const int warps = gridDim.x * (kMostWarps - 1);
    first = bounds[0] + (threadIdx.x / kWarp - 1) * gridDim.x + blockIdx.x;
    mine = threadIdx.x % kWarp * warps, step = kWarp * warps;
  }
};

// Pushes this warp's rows of an expert. Returns false if the wait for one of them was `over` first.
__device__ bool push_expert(const PushFinished& job, const MyTokens& tokens, int expert,
                            const volatile bool& over) {
  for (int first = tokens.first; first < tokens.end; first += tokens.step) {
    const int64_t token = first + tokens.mine;
    const int depth = token < tokens.end ? job.all.num_valid[token] : 0;
    for (int entry = 0; __any_sync(~0u, entry < depth); ++entry) {
      const int64_t cell = token * job.fan + entry;
      const int row = entry < depth ? job.all.rows[cell] : -1;
      const bool wanted = row >= 0 && row / job.expert_rows == expert;
      for (unsigned left = __ballot_sync(~0u, wanted); left; left &= left - 1) {
        const int lane = __ffs(left) - 1, its_row = __shfl_sync(~0u, row, lane);
        const int64_t its_cell = __shfl_sync(~0u, cell, lane);
        while (!__all_sync(~0u, is_written(job.gemm, expert, its_row % job.expert_rows))) {
          if (__any_sync(~0u, over)) return false;
          __nanosleep(200);
        }
        Spot to(job.inboxes, its_cell / job.fan);
        if (!to.exists()) continue;
        to.row = to.row * job.fan + job.all.slots[its_cell];
        copy_row(row_in(job.y, its_row), to.in(job.inboxes.data), job.row_bytes);
      }
    }
  }
  return true;
}

// Warp 0 watches for the end of the GEMM, and bounds the others' waits.
__global__ void __launch_bounds__(kMostWarps* kWarp, 1)
    push_finished_kernel(const __grid_constant__ PushFinished job, const Patience patience) {
  __shared__ volatile bool over;
  if (threadIdx.x == 0) over = false;
  __syncthreads();
  if (threadIdx.x < kWarp) {
    await_all(job.gemm, patience);
    over = true;
    return;
  }
  const MyTokens tokens(job.bounds);
  int expert = 0;
  while (expert < job.gemm.experts && !__any_sync(~0u, over) &&
         push_expert(job, tokens, expert, over)) {
    ++expert;
  }
  for (int64_t token = tokens.first + tokens.mine; token < tokens.end; token += tokens.step) {
    int left = 0;
    for (int entry = 0; entry < job.all.num_valid[token]; ++entry) {
      const int row = job.all.rows[token * job.fan + entry];
      if (row >= 0 && row / job.expert_rows < expert) continue;
      job.unsent.rows[token * job.fan + left] = row;
      job.unsent.slots[token * job.fan + left++] = job.all.slots[token * job.fan + entry];
    }
    job.unsent.num_valid[token] = left;
  }
}

}  // namespace

void await_blocks(const GemmSignals& job, const Patience& patience, cudaStream_t stream) {
  launch(await_blocks_kernel, 1, kWarp, 0, false, stream, job, patience);
}

void prepare_gemm_signals() { load(await_blocks_kernel), load(push_finished_kernel); }

PushFinishedKernel::PushFinishedKernel(const Signals& s)
    : patience_{s.timeout_ns, s.silent, s.ranks, s.reports} {}

void PushFinishedKernel::run(const PushFinished& job, cudaStream_t stream) const {
  launch(push_finished_kernel, job.blocks, kMostWarps * kWarp, 0, false, stream, job, patience_);
}

}  // namespace moe_comm
