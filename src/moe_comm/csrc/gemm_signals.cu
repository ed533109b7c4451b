#include "flags.cuh"
#include "gemm_signals.h"
#include "launch.cuh"

namespace moe_comm {
namespace {

constexpr int kNoResults = 2;  // As in formats/status.py.

__global__ void await_blocks_kernel(const __grid_constant__ GemmSignals job) {
  const Deadline deadline(job.timeout_ns, 0);
  bool late = false;
  for (int expert = threadIdx.x; expert < job.experts; expert += blockDim.x) {
    const unsigned* signal = job.signals + expert * job.expert_stride;
    for (int left = job.counts[expert]; left > 0;
         left -= job.block_rows, signal += job.block_stride) {
      while (!late && ptx::load_acquire_gpu(signal) < job.threshold) {
        late = deadline.over(job.reports, deadline.elapsed());
      }
    }
  }
  if (!__syncthreads_or(late)) return;
  for (int rank = threadIdx.x; rank < job.ranks; rank += blockDim.x) job.silent[rank] = kMasked;
  if (threadIdx.x == 0) ptx::store_relaxed(job.reports.timeout, kNoResults);
}

}  // namespace

void await_blocks(const GemmSignals& job, cudaStream_t stream) {
  launch(await_blocks_kernel, 1, 128, 0, false, stream, job);
}

void prepare_gemm_signals() { load(await_blocks_kernel); }

}  // namespace moe_comm
