// Both halves of a decode combine. Each warp takes a run of pieces of sums. Its lanes each look up
// one term of a sum, and then all of them load every term.
#include <type_traits>

#include "decode.cuh"
#include "launch.cuh"
#include "pairs.cuh"

namespace moe_comm {
namespace {

// A lane has eight vectors in flight. An owner's sums have most of their terms, and an expert
// rank's have one or two.
constexpr int kManyTerms = 8, kFewTerms = 2, kPushVectors = 4;

struct alignas(16) Term {
  const char* row;
  float weight;
};

// The terms of the sum that a warp is working on.
struct Terms {
  Term* list;
  int count;

  // Each lane gives one, with no row if it is absent.
  __device__ explicit Terms(const Term& mine) {
    __shared__ Term lists[kWarps][kWarp];
    list = lists[threadIdx.x / kWarp];
    const unsigned present = __ballot_sync(~0u, mine.row != nullptr);
    count = __popc(present);
    __syncwarp();  // Every lane has read the last list.
    if (mine.row) list[__popc(present & ((1u << threadIdx.x % kWarp) - 1))] = mine;
    __syncwarp();
  }

  // Writes the sum of the vectors that are `at` bytes into the rows.
  template <typename Pair>
  __device__ void add(char* sum, int at) const {
    VectorSum<Pair> total;
    for (int done = 0; done < count; done += kManyTerms) {
      uint4 values[kManyTerms] = {};
#pragma unroll
      for (int n = 0; n < kManyTerms; ++n) {
        if (done + n < count) values[n] = ptx::load_vector(list[done + n].row + at);
      }
#pragma unroll
      for (int n = 0; n < kManyTerms; ++n) {
        if (done + n < count) total.add(values[n], list[done + n].weight);
      }
    }
    *reinterpret_cast<uint4*>(sum + at) = total.rounded();
  }

  // The same for kPushVectors vectors, a step apart, if there are at most kFewTerms.
  template <typename Pair>
  __device__ void add_few(char* sum, int first, int row_bytes) const {
    uint4 values[kFewTerms][kPushVectors] = {};
#pragma unroll
    for (int n = 0; n < kFewTerms; ++n) {
#pragma unroll
      for (int v = 0, at = first; v < kPushVectors; ++v, at += kStep) {
        if (n < count && at < row_bytes) values[n][v] = ptx::load_vector(list[n].row + at);
      }
    }
#pragma unroll
    for (int v = 0, at = first; v < kPushVectors; ++v, at += kStep) {
      VectorSum<Pair> total;
#pragma unroll
      for (int n = 0; n < kFewTerms; ++n) {
        if (n < count) total.add(values[n][v], list[n].weight);
      }
      if (at < row_bytes) *reinterpret_cast<uint4*>(sum + at) = total.rounded();
    }
  }
};

// Copies one piece of a row, or zeros if there is none.
__device__ void copy_piece(const char* source, char* destination, int first, int row_bytes) {
  uint4 values[kPushVectors] = {};
#pragma unroll
  for (int n = 0, at = first; n < kPushVectors; ++n, at += kStep) {
    if (source && at < row_bytes) values[n] = ptx::load_vector(source + at);
  }
#pragma unroll
  for (int n = 0, at = first; n < kPushVectors; ++n, at += kStep) {
    if (at < row_bytes) *reinterpret_cast<uint4*>(destination + at) = values[n];
  }
}

// With no `Pair`, it copies by slot.
template <typename Pair>
__global__ void __launch_bounds__(kThreads, 2) push_kernel(const __grid_constant__ Push job) {
  const Sum& sum = job.sum;
  const int lane = threadIdx.x % kWarp;
  ptx::griddep_wait();
  ptx::griddep_launch_dependents();
  // A small batch's maps come with its bounds, so that reading them takes no second trip.
  if (const int at = lane * kLineWords; threadIdx.x < kWarp && at < sum.most * sum.fan) {
    ptx::prefetch(sum.src.row_map + at);
    if (job.slots || sum.weights)
      ptx::prefetch(job.slots ? job.slots + at : (int*)sum.weights + at);
  }
  if (const int at = lane * kLineWords; threadIdx.x / kWarp == 1 && at < min(sum.most, 512)) {
    for (const int* map : {sum.num_valid, sum.dst.row_map, sum.dst.peers}) ptx::prefetch(map + at);
    ptx::prefetch(sum.dst.table);
  }
  const int pieces = ceil_div(sum.row_bytes, kPushVectors * kStep);
  const Run run(0, sum.bounds[1], pieces, gridDim.x);
  for (int item = run.first_item, piece = run.first_piece, left = run.count; left;
       ++item, piece = 0) {
    const int64_t position = int64_t(item) * sum.fan + min(lane, sum.fan - 1);
    const int depth = sum.num_valid[item], slot = job.slots ? job.slots[position] : 0;
    const float weight = sum.weights ? sum.weights[position] : sum.scale;
    const Spot from(sum.src, position), to(sum.dst, item);
    const char* row = lane < depth && from.exists() ? from.in(sum.src.data) : nullptr;
    const Terms terms({row, weight});
    char* total = to.in(sum.dst.data);
    for (; piece < pieces && left; ++piece, --left) {
      const int first = piece * kPushVectors * kStep + lane * kVector;
      if constexpr (std::is_void_v<Pair>) {
        for (int entry = 0; entry < depth; ++entry) {
          const auto source = __shfl_sync(~0u, reinterpret_cast<uintptr_t>(row), entry);
          const int place = to.row * sum.fan + __shfl_sync(~0u, slot, entry);
          char* destination = row_in(sum.dst.data, place) + to.shift;
          copy_piece(reinterpret_cast<const char*>(source), destination, first, sum.row_bytes);
        }
      } else if (terms.count <= kFewTerms) {
        terms.add_few<Pair>(total, first, sum.row_bytes);
      } else {
        const int end = min(first + kPushVectors * kStep, sum.row_bytes);
#pragma unroll 1
        for (int at = first; at < end; at += kStep) terms.add<Pair>(total, at);
      }
    }
  }
}

// One block does the work of `send_row_indices`. Its first loads do not wait for the bounds.
__device__ void send_row_indices(const Signals& s, const Collect& job, int64_t bank) {
  const RecvMaps& maps = job.maps;
  const int end = maps.bounds[1];
  for (int item = threadIdx.x; item < job.room; item += kThreads) {
    const int64_t cell = int64_t(item) * job.fan;
    const int owner = maps.owners[item], token = maps.tokens[item], depth = maps.num_valid[item];
    int row = maps.rows[cell], slot = maps.slots[cell];
    if (item >= end) break;
    int* inbox = const_cast<int*>(job.sum.src.row_map) + (s.peer_lines[owner] + bank) * kLineWords;
    for (int entry = 0; entry < depth; ++entry) {
      if (entry) row = maps.rows[cell + entry], slot = maps.slots[cell + entry];
      inbox[token * job.sum.fan + slot] = row < 0 ? -1 : row + job.first_row;
    }
  }
  __syncthreads();
}

// What the plan says of one term of an owner's sum. It can be read before the message arrives.
struct Source {
  int64_t position;
  int depth, rank;
  float weight;

  Source() = default;
  __device__ Source(const Sum& sum, int item) {
    position = int64_t(item) * sum.fan + min(int(threadIdx.x % kWarp), sum.fan - 1);
    depth = sum.num_valid ? sum.num_valid[item] : sum.fan;
    rank = sum.ranks[position];
    weight = sum.weights ? sum.weights[position] : sum.scale;
  }

  __device__ Term term(const Signals& s, const Collect& job, const Arrived& arrived) const {
    const Sum& sum = job.sum;
    const int64_t bank = bank_line(s.channels[kCombine], arrived.count() - 1);
    if (threadIdx.x % kWarp >= depth || rank < 0 || !arrived.from(s, rank)) return {};
    if (!job.in_place) return {row_in(sum.src.data, position) + bank * kLine, weight};
    const int64_t lines = s.peer_lines[rank];
    const unsigned row = sum.src.row_map[bank * kLineWords + position];
    return {row < sum.limit ? row_in(sum.src.data, row) + lines * kLine : nullptr, weight};
  }
};

template <typename Pair>
__global__ void __launch_bounds__(kThreads, 2)
    collect_kernel(const __grid_constant__ Signals s, const __grid_constant__ Collect job) {
  const Sum& sum = job.sum;
  const int pieces = ceil_div(sum.row_bytes, kStep);
  Run run(0, job.step.wait == kNoChannel ? 0 : sum.most, pieces, gridDim.x);
  ptx::griddep_wait();
  Source source = run.count ? Source(sum, run.first_item) : Source();
  const Arrived arrived =
      signal_and_wait(s, s.channels[kCombine], job.step, job.grid, [&](int64_t bank) {
        if (job.in_place) send_row_indices(s, job, bank);
      });
  if (blockIdx.x >= arrived.blocks) return;
  if (arrived.blocks < gridDim.x) {
    run = Run(0, sum.most, pieces, arrived.blocks);
    if (run.count) source = Source(sum, run.first_item);
  }
  for (int item = run.first_item, piece = run.first_piece, left = run.count; left;
       ++item, piece = 0) {
    const Terms terms(source.term(s, job, arrived));
    if (left > pieces - piece) source = Source(sum, item + 1);
    for (; piece < pieces && left; ++piece, --left) {
      const int at = piece * kStep + threadIdx.x % kWarp * kVector;
      if (at < sum.row_bytes) terms.add<Pair>(row_in(sum.dst.data, item), at);
    }
  }
}

// By `Type`.
constexpr void (*kPushKernels[])(Push) = {push_kernel<__nv_bfloat162>, push_kernel<__half2>,
                                          push_kernel<float2>};
constexpr void (*kCollectKernels[])(Signals, Collect) = {
    collect_kernel<__nv_bfloat162>, collect_kernel<__half2>, collect_kernel<float2>};

}  // namespace

PushKernel::PushKernel(const Signals&, bool use_pdl) : use_pdl(use_pdl) {
  for (auto kernel : kPushKernels) load(kernel);
  load(push_kernel<void>);
}

void PushKernel::run(const Push& job, cudaStream_t stream) const {
  launch(job.slots ? push_kernel<void> : kPushKernels[job.sum.type], job.blocks, kThreads, 0,
         use_pdl, stream, job);
}

CollectKernel::CollectKernel(const Signals& signals, bool use_pdl)
    : signals(signals), use_pdl(use_pdl) {
  for (auto kernel : kCollectKernels) load(kernel);
}

void CollectKernel::run(const Collect& job, cudaStream_t stream) const {
  launch(kCollectKernels[job.sum.type], job.grid.blocks, kThreads, 0, use_pdl, stream, signals,
         job);
}

}  // namespace moe_comm
