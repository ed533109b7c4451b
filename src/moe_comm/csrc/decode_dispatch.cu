// The kernels that receive a decode dispatch: on one node, and after direct puts.
#include "place.cuh"

namespace moe_comm {
namespace {

struct NodeMessages {
  static constexpr bool kFixedRecords = false;
  const Unpack& job;

  __device__ const int* routing(int owner) const {
    return job.place.routing + lines(owner) * kLineWords;
  }
  __device__ const int* header(int owner) const { return routing(owner) + job.header_at; }
  __device__ int first_record(const Headers& headers, int owner) const {
    return -headers.records(owner);
  }
  __device__ int64_t lines(int owner) const { return job.origins[owner]; }
};

// Each layout has its own kernel, since a jump over another's code misses the instruction cache.
template <Layout kLayout, bool kPulls>
__global__ void __launch_bounds__(kMostThreads, 1)
    receive_kernel(const __grid_constant__ Signals s, const __grid_constant__ Receive job,
                   const __grid_constant__ Deal deal) {
  Exchange exchange(s, kDispatch, job.step, job.place.grid);
  ptx::griddep_wait();
  receive<kLayout, kPulls>(exchange, job, deal);
}

template <Layout kLayout>
__global__ void __launch_bounds__(kMostThreads, 1)
    unpack_kernel(const __grid_constant__ Unpack job, const __grid_constant__ Deal deal) {
  Unit unit = deal.first(job.place.grid, false);
  ptx::griddep_wait();
  ptx::griddep_launch_dependents();
  const NodeMessages from{job};
  place_all<kLayout>(job.place, deal, PlainReader<true, NodeMessages>{job.place, from}, unit,
                     false);
  if (blockIdx.x == 0 && threadIdx.x < deal.ranks) {
    job.counts[2 + job.distances[threadIdx.x]] = from.header(threadIdx.x)[kRecords];
  }
}

// By `Layout`. The last one is for rows that the owners have pushed.
constexpr void (*kReceiveKernels[])(Signals, Receive, Deal) = {
    receive_kernel<kExpert, true>, receive_kernel<kRank, true>, receive_kernel<kBatched, true>,
    receive_kernel<kRank, false>};
constexpr void (*kUnpackKernels[])(Unpack, Deal) = {unpack_kernel<kExpert>, unpack_kernel<kRank>,
                                                    unpack_kernel<kBatched>};

}  // namespace

ReceiveKernel::ReceiveKernel(const Signals& signals, bool use_pdl)
    : signals(signals), use_pdl(use_pdl) {
  for (auto kernel : kReceiveKernels) load(kernel);
}

void ReceiveKernel::run(const Receive& job, cudaStream_t stream) const {
  const auto kernel = kReceiveKernels[job.place.row_bytes ? job.place.layout : kBatched + 1];
  launch_place(kernel, job.place, signals.ranks, use_pdl, stream, 1, signals, job);
}

UnpackKernel::UnpackKernel(int ranks, bool use_pdl) : ranks(ranks), use_pdl(use_pdl) {
  for (auto kernel : kUnpackKernels) load(kernel);
}

void UnpackKernel::run(const Unpack& job, cudaStream_t stream) const {
  launch_place(kUnpackKernels[job.place.layout], job.place, ranks, use_pdl, stream, 1, job);
}

}  // namespace moe_comm
