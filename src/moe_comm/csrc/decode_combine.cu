// The kernels of a decode combine.
#include "sums.cuh"

namespace moe_comm {
namespace {

template <typename Pair>
__global__ void __launch_bounds__(kMostThreads, 1)
    push_kernel(int ranks, const __grid_constant__ Push job,
                const __grid_constant__ Shares shares) {
  __shared__ int64_t inboxes[kMostRanks];
  const Sum& sum = job.sum;
  const Pieces mine = shares.mine(job.likely, false);
  ptx::griddep_wait();
  ptx::griddep_launch_dependents();
  const int64_t inbox_lines = threadIdx.x < ranks ? sum.dst.table[threadIdx.x] : 0;
  const int items = sum.bounds[1];
  Result result{};
  if (mine.left) result.read(job, mine.item);
  if (threadIdx.x < ranks) inboxes[threadIdx.x] = inbox_lines;
  __syncthreads();
  push_pieces<Pair>(job, shares, mine, result, items, Inboxes{sum.dst.data, inboxes});
}

template <typename Pair>
__global__ void __launch_bounds__(kMostThreads, 1)
    collect_kernel(const __grid_constant__ Signals s, const __grid_constant__ Collect job,
                   const __grid_constant__ Shares shares) {
  Exchange exchange(s, kCombine, job.step, job.grid);
  const Pieces mine = shares.mine(job.step.wait == kNoChannel ? 0 : job.sum.most, false);
  ptx::griddep_wait();
  collect<Pair>(exchange, job, shares, mine);
}

// By `Type`.
constexpr void (*kPushKernels[])(int, Push, Shares) = {push_kernel<__nv_bfloat162>,
                                                       push_kernel<__half2>, push_kernel<float2>};
constexpr void (*kCollectKernels[])(Signals, Collect, Shares) = {
    collect_kernel<__nv_bfloat162>, collect_kernel<__half2>, collect_kernel<float2>};

}  // namespace

PushKernel::PushKernel(const Signals& signals, bool use_pdl)
    : ranks(signals.ranks), use_pdl(use_pdl) {
  for (auto kernel : kPushKernels) load(kernel);
  load(push_kernel<void>);
}

void PushKernel::run(const Push& job, cudaStream_t stream) const {
  launch(copies(job) ? push_kernel<void> : kPushKernels[job.sum.type], job.grid.blocks,
         job.grid.threads, 0, use_pdl, stream, ranks, job,
         Shares(job.grid, ceil_div(job.sum.row_bytes, kPushPiece)));
}

CollectKernel::CollectKernel(const Signals& signals, bool use_pdl)
    : signals(signals), use_pdl(use_pdl) {
  for (auto kernel : kCollectKernels) load(kernel);
}

void CollectKernel::run(const Collect& job, cudaStream_t stream) const {
  launch(kCollectKernels[job.sum.type], job.grid.blocks, job.grid.threads, 0, use_pdl, stream,
         signals, job, Shares(job.grid, ceil_div(job.sum.row_bytes, kStep)));
}

}  // namespace moe_comm
