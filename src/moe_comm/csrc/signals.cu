#include <algorithm>

#include "launch.cuh"
#include "step.cuh"

namespace moe_comm {
namespace {

__global__ void __launch_bounds__(1024) step_kernel(const __grid_constant__ Signals s, Step step) {
  take_step(s, step);
}

__global__ void leave_kernel(const __grid_constant__ Signals s) {
  ptx::fence_system();
  for (int peer = threadIdx.x; peer < s.ranks; peer += blockDim.x) {
    for (const Channel& channel : s.channels) {
      ptx::store_relaxed(moved(channel.dropped + s.rank, s.peer_lines[peer]), kLeft);
    }
  }
}

}  // namespace

void prepare_signals() { load(step_kernel), load(leave_kernel); }

void Signals::run(const Step& step, cudaStream_t stream) const {
  const int threads = std::min((ranks + 31) / 32 * 32, 1024);
  if (step.barrier == kLeave) return launch(leave_kernel, 1, threads, 0, false, stream, *this);
  launch(step_kernel, 1, threads, 0, use_pdl, stream, *this, step);
}

}  // namespace moe_comm
