// Blocks draw their shares of a half's rows, and the last to finish one takes the next half's step.
// So a block waits only for blocks that are running, and they need not all have an SM at once.
#include "chain.h"
#include "copy.cuh"
#include "reduce.cuh"
#include "step.cuh"

namespace moe_comm {
namespace {

// How each half's rows are divided.
struct Division {
  Cut cut;
  SumBuffers buffers;
};

struct Divisions {
  Division halves[2];
};

#if __CUDA_ARCH__ >= 900

struct Counters {
  unsigned begun;
  unsigned steps;     // That have been taken.
  unsigned drawn[2];  // Shares, of each half.
  unsigned finished;  // Shares of the first half.
  unsigned ended;     // Blocks.
};

// Adds one, and tells all threads of the block what was there.
__device__ unsigned draw(unsigned* counter, bool has_sent_rows = false) {
  __shared__ unsigned found;
  __syncthreads();
  if (threadIdx.x == 0) {
    has_sent_rows ? ptx::fence_system() : __threadfence();
    found = atomicAdd(counter, 1);
    __threadfence();
  }
  __syncthreads();
  return found;
}

__device__ __forceinline__ void move_rows(const Half& half, const Division& division,
                                          unsigned number, char* buffers, Loads& loads) {
  const int warps = half.move == kCopy ? division.cut.warps : division.buffers.warps;
  const Share share{number, gridDim.x, unsigned(warps)};
  if (threadIdx.x / kWarp >= warps) return;
  const int bytes = division.buffers.bytes;
  if (half.move == kCopy) {
    tma_copy(half.copy, division.cut, share, buffers, loads);
    ptx::tma_wait();
  } else if (half.sum.type == kBfloat16) {
    tma_reduce<__nv_bfloat162>(half.sum, bytes, share, buffers, loads);
  } else if (half.sum.type == kFloat16) {
    tma_reduce<__half2>(half.sum, bytes, share, buffers, loads);
  } else {
    tma_reduce<float2>(half.sum, bytes, share, buffers, loads);
  }
}

__device__ __noinline__ void open_half(const Signals& s, const Step& step, unsigned* steps) {
  if (step.barrier != kNoBarrier || step.signal != kNoChannel) take_step(s, step);
  draw(steps);
}

__device__ __forceinline__ void run_half(const Signals& s, const Chain& job,
                                         const Divisions& divisions, int at, char* buffers,
                                         Loads& loads) {
  Counters& counters = *reinterpret_cast<Counters*>(job.counters);
  if (threadIdx.x == 0) {
    while (ptx::load_acquire_gpu(&counters.steps) <= at) __nanosleep(100);
  }
  for (unsigned number; (number = draw(counters.drawn + at)) < gridDim.x;) {
    ptx::fence_all_proxies();
    move_rows(job.halves[at], divisions.halves[at], number, buffers, loads);
    ptx::fence_all_proxies();
    if (!at && draw(&counters.finished, true) == gridDim.x - 1) {
      open_half(s, job.halves[1].step, &counters.steps);
    }
  }
}

#endif

__global__ void __launch_bounds__(kMostWarps* kWarp, 1)
    chain_kernel(const __grid_constant__ Signals s, const __grid_constant__ Chain job,
                 const __grid_constant__ Divisions divisions) {
#if __CUDA_ARCH__ >= 900
  extern __shared__ __align__(128) char buffers[];
  Counters& counters = *reinterpret_cast<Counters*>(job.counters);
  Loads loads;
  if (draw(&counters.begun) == 0) open_half(s, job.halves[0].step, &counters.steps);
  run_half(s, job, divisions, 0, buffers, loads);
  run_half(s, job, divisions, 1, buffers, loads);
  if (draw(&counters.ended) == gridDim.x - 1 && threadIdx.x == 0) counters = {};
#endif
}

}  // namespace

ChainKernel::ChainKernel(const Signals& signals, int sms)
    : signals_(signals), sms_(sms), buffer_bytes_(reserve_shared(chain_kernel)) {}

void ChainKernel::run(const Chain& job, cudaStream_t stream) const {
  Divisions divisions{};  // With no warps, a half moves nothing.
  for (int at = 0; at < 2; ++at) {
    const Half& half = job.halves[at];
    if (half.move == kCopy && half.copy.most) {
      divisions.halves[at].cut = cut_of(half.copy, sms_, buffer_bytes_);
    } else if (half.move == kSum && half.sum.most) {
      divisions.halves[at].buffers = SumBuffers::of(half.sum, buffer_bytes_);
    }
  }
  // A GEMM's blocks come in clusters of two, so a lone block of ours would keep it from two SMs.
  cudaLaunchAttribute pairs{cudaLaunchAttributeClusterDimension};
  pairs.val.clusterDim = {2, 1, 1};
  launch_with(sms_ % 2 ? nullptr : &pairs, chain_kernel, sms_, kMostWarps * kWarp, buffer_bytes_,
              stream, signals_, job, divisions);
}

}  // namespace moe_comm
