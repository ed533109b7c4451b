// Both halves of a decode combine. Each warp takes a run of pieces of sums. Its lanes each look up
// one term of a sum, and then all of them load every term.
#include <type_traits>

#include "decode.cuh"
#include "launch.cuh"
#include "pairs.cuh"

namespace moe_comm {
namespace {

constexpr int kVectors = 8;      // That a lane has in flight.
constexpr int kPushVectors = 4;  // In a piece of an expert rank's sum. Most of those have one term.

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
    __shared__ Term lists[kMostWarps][kWarp];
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
#pragma unroll 1
    for (const Term *next = list, *end = list + count; next < end; next += kVectors) {
      const int left = end - next;
      uint4 values[kVectors] = {};
#pragma unroll
      for (int n = 0; n < kVectors; ++n) {
        if (n < left) values[n] = ptx::load_vector(next[n].row + at);
      }
#pragma unroll
      for (int n = 0; n < kVectors; ++n) {
        if (n == left) break;
        total.add(values[n], next[n].weight);
      }
    }
    *reinterpret_cast<uint4*>(sum + at) = total.rounded();
  }

  // The same for several vectors, a step apart, if there are at most kTerms.
  template <typename Pair, int kTerms>
  __device__ void add_few(char* sum, int first, int row_bytes) const {
    constexpr int kAcross = kVectors / kTerms;
    const int bytes = row_bytes - first;
    uint4 values[kTerms][kAcross] = {};
#pragma unroll
    for (int n = 0; n < kTerms; ++n) {
      const char* row = list[n].row + first;
#pragma unroll
      for (int v = 0; v < kAcross; ++v) {
        if (n < count && v * kStep < bytes) values[n][v] = ptx::load_vector(row + v * kStep);
      }
    }
#pragma unroll
    for (int v = 0; v < kAcross; ++v) {
      VectorSum<Pair> total;
#pragma unroll
      for (int n = 0; n < kTerms; ++n) {
        if (n < count) total.add(values[n][v], list[n].weight);
      }
      if (v * kStep < bytes) *reinterpret_cast<uint4*>(sum + first + v * kStep) = total.rounded();
    }
  }

  template <typename Pair>
  __device__ void add_piece(char* sum, int first, int row_bytes) const {
    if (count <= 2) return add_few<Pair, 2>(sum, first, row_bytes);
    const int end = min(first + kPushVectors * kStep, row_bytes);
#pragma unroll 1
    for (int at = first; at < end; at += count <= 4 ? 2 * kStep : kStep) {
      count <= 4 ? add_few<Pair, 4>(sum, at, row_bytes) : add<Pair>(sum, at);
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
__global__ void __launch_bounds__(kMostThreads, 1)
    push_kernel(const __grid_constant__ Push job, const __grid_constant__ Shares shares) {
  const Sum& sum = job.sum;
  const int lane = threadIdx.x % kWarp, pieces = shares.pieces;
  ptx::griddep_wait();
  ptx::griddep_launch_dependents();
  for (Pieces mine = shares.mine(sum.bounds[1], false); mine.left;) {
    const int item = mine.item, position = item * sum.fan + min(lane, sum.fan - 1);
    const int depth = sum.num_valid[item], from = sum.src.row_map[position];
    const int to = sum.dst.row_map[item], slot = job.slots ? job.slots[position] : 0;
    const float weight = sum.weights ? sum.weights[position] : sum.scale;
    char* inbox = sum.dst.data.base + sum.dst.table[sum.dst.peers[item]] * kLine;
    const char* row = lane < depth && from >= 0 ? row_in(sum.src.data, from) : nullptr;
    const Terms terms({row, weight});
#pragma unroll 1
    for (; mine.left && mine.item == item; mine.next(pieces)) {
      const int first = mine.piece * kPushVectors * kStep + lane * kVector;
      if constexpr (std::is_void_v<Pair>) {
#pragma unroll 1
        for (int entry = 0; entry < depth; ++entry) {
          const auto source = __shfl_sync(~0u, reinterpret_cast<uintptr_t>(row), entry);
          const int place = to * sum.fan + __shfl_sync(~0u, slot, entry);
          char* destination = inbox + place * sum.dst.data.row_stride;
          copy_piece(reinterpret_cast<const char*>(source), destination, first, sum.row_bytes);
        }
      } else if (terms.count == 1 && mine.left > 1 && mine.piece + 1 < pieces) {
        terms.add_few<Pair, 1>(inbox + to * sum.dst.data.row_stride, first, sum.row_bytes);
        mine.next(pieces);  // That was two pieces.
      } else {
        terms.add_piece<Pair>(inbox + to * sum.dst.data.row_stride, first, sum.row_bytes);
      }
    }
  }
}

// One block does the work of `send_row_indices`. Its first loads do not wait for the bounds.
__device__ void send_row_indices(const Exchange& exchange, const Collect& job) {
  const RecvMaps& maps = job.maps;
  const int end = maps.bounds[1];
  const uint64_t message = *exchange.channel.sent;
#pragma unroll 1
  for (int item = threadIdx.x; item < job.room; item += blockDim.x) {
    const int cell = item * job.fan, second = cell + (job.fan > 1);
    const int owner = maps.owners[item], token = maps.tokens[item], depth = maps.num_valid[item];
    const int rows[] = {maps.rows[cell], maps.rows[second]},
              slots[] = {maps.slots[cell], maps.slots[second]};
    if (item >= end) break;
    const int64_t lines = exchange.lines[owner] + bank_line(exchange.channel, message);
    int* cells = const_cast<int*>(job.sum.src.row_map) + lines * kLineWords + token * job.sum.fan;
    const auto send = [&](int row, int slot) { cells[slot] = row < 0 ? -1 : row + job.first_row; };
    send(rows[0], slots[0]);
    if (depth > 1) send(rows[1], slots[1]);
#pragma unroll 1
    for (int entry = 2; entry < depth; ++entry)
      send(maps.rows[cell + entry], maps.slots[cell + entry]);
    if (item + blockDim.x >= end) break;
  }
  __syncthreads();
}

// What the plan says of one term of an owner's sum. It can be read before the message arrives.
struct Source {
  int depth, rank;
  float weight;

  __device__ static int position(const Sum& sum, int item) {
    return item * sum.fan + min(int(threadIdx.x % kWarp), sum.fan - 1);
  }

  __device__ void read(const Sum& sum, int item) {
    depth = sum.num_valid ? sum.num_valid[item] : sum.fan;
    rank = sum.ranks[position(sum, item)];
    weight = sum.weights ? sum.weights[position(sum, item)] : sum.scale;
  }

  __device__ Term term(const Exchange& exchange, const Collect& job, const Arrived& arrived,
                       int item) const {
    const Sum& sum = job.sum;
    int64_t lines = bank_line(exchange.channel, arrived.count() - 1);
    if (threadIdx.x % kWarp >= depth || rank < 0 || !arrived.from(exchange.s, rank)) return {};
    unsigned row = position(sum, item);
    if (job.in_place) {
      row = sum.src.row_map[lines * kLineWords + row], lines = exchange.lines[rank];
      if (row >= sum.limit) return {};
    }
    return {sum.src.data.base + lines * kLine + row * sum.src.data.row_stride, weight};
  }
};

template <typename Pair>
__global__ void __launch_bounds__(kMostThreads, 1)
    collect_kernel(const __grid_constant__ Signals s, const __grid_constant__ Collect job,
                   const __grid_constant__ Shares shares) {
  const Sum& sum = job.sum;
  const Exchange exchange(s, kCombine);
  const int pieces = shares.pieces;
  Pieces mine = shares.mine(job.step.wait == kNoChannel ? 0 : sum.most, false);
  ptx::griddep_wait();
  Source source{};
  if (mine.left) source.read(sum, mine.item);
  const auto before_signal = [&] {
    if (job.in_place) send_row_indices(exchange, job);
  };
  exchange.run(job.step, shares, before_signal, [&](const Arrived& arrived) {
    if (arrived.late()) {
      mine = shares.mine(sum.most, true);
      if (mine.left) source.read(sum, mine.item);
    }
    while (mine.left) {
      const int item = mine.item;
      const Terms terms(source.term(exchange, job, arrived, item));
      if (mine.left > pieces - mine.piece) source.read(sum, item + 1);
#pragma unroll 1
      for (; mine.left && mine.item == item; mine.next(pieces)) {
        const int at = mine.piece * kStep + threadIdx.x % kWarp * kVector;
        if (at < sum.row_bytes)
          terms.add<Pair>(sum.dst.data.base + item * sum.dst.data.row_stride, at);
      }
    }
  });
}

// By `Type`.
constexpr void (*kPushKernels[])(Push, Shares) = {push_kernel<__nv_bfloat162>, push_kernel<__half2>,
                                                  push_kernel<float2>};
constexpr void (*kCollectKernels[])(Signals, Collect, Shares) = {
    collect_kernel<__nv_bfloat162>, collect_kernel<__half2>, collect_kernel<float2>};

}  // namespace

PushKernel::PushKernel(const Signals&, bool use_pdl) : use_pdl(use_pdl) {
  for (auto kernel : kPushKernels) load(kernel);
  load(push_kernel<void>);
}

void PushKernel::run(const Push& job, cudaStream_t stream) const {
  launch(job.slots ? push_kernel<void> : kPushKernels[job.sum.type], job.grid.blocks,
         job.grid.threads, 0, use_pdl, stream, job,
         Shares(job.grid, ceil_div(job.sum.row_bytes, kPushVectors * kStep)));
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
