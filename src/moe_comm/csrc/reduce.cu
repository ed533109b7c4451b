#include "reduce.cuh"

namespace moe_comm {
namespace {

template <typename Pair>
__global__ void __launch_bounds__(kMostWarps* kWarp, 1)
    tma_reduce_kernel(const __grid_constant__ Sum job, const int buffer_bytes) {
#if __CUDA_ARCH__ >= 900
  extern __shared__ __align__(128) char buffers[];
  Loads loads;
  ptx::griddep_wait();
  ptx::griddep_launch_dependents();
  tma_reduce<Pair>(job, buffer_bytes, Share::by_block(), buffers, loads);
#endif
}

// By `Type`.
constexpr void (*kKernels[])(Sum, int) = {tma_reduce_kernel<__nv_bfloat162>,
                                          tma_reduce_kernel<__half2>, tma_reduce_kernel<float2>};

}  // namespace

RowReduce::RowReduce(int sms, bool use_pdl) : sms_(sms), use_pdl_(use_pdl) {
  for (auto kernel : kKernels) buffer_bytes_ = reserve_shared(kernel);
}

void RowReduce::run(const Sum& job, cudaStream_t stream) const {
  if (job.most == 0) return;
  const SumBuffers buffers = SumBuffers::of(job, buffer_bytes_);
  launch(kKernels[job.type], sms_, buffers.warps * kWarp, buffers.in_all(), use_pdl_, stream, job,
         buffers.bytes);
}

}  // namespace moe_comm
