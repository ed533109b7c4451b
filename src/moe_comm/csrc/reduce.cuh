// Sums of rows that TMA brings into shared memory. Each warp has a buffer, which it
// divides among the terms that are present. So it has as many bytes in flight for one term as for
// eight, and spends no instruction on the absent ones.
#pragma once

#include "pairs.cuh"
#include "rows.cuh"

namespace moe_comm {

// How a block's shared memory is divided. Each warp's weights follow all the buffers.
struct SumBuffers {
  static constexpr int kWeightBytes = kWarp * sizeof(float);
  int warps;
  int bytes;  // For each.

  // A warp loads from one item at a time, so short rows need more warps to fill the buffers.
  static SumBuffers of(const Sum& job, int shared_bytes) {
    const int warps = job.row_bytes * kMostWarps <= shared_bytes ? kMostWarps : kMostWarps / 2;
    return {warps, (shared_bytes / warps - kWeightBytes) / kLine * kLine};
  }

  int in_all() const { return warps * (bytes + kWeightBytes); }
};

#if __CUDA_ARCH__ >= 900

// One term of an item's sum, for each lane.
struct Term {
  const char* row = nullptr;
  float weight = 0;
  char* sum;

  // No load depends on another of these, but for those of tables.
  __device__ Term(const Sum& job, const Side& src, int64_t item, int lane) {
    const int64_t position = item * job.fan + min(lane, job.fan - 1);
    const int depth = job.num_valid ? job.num_valid[item] : job.fan;
    const int rank = job.ranks ? job.ranks[position] : 0;
    weight = job.weights ? job.weights[position] : job.scale;
    const Spot from(src, position), to(job.dst, item);
    const bool left_out = rank < 0 || (job.silent && job.silent[rank]);
    const bool exists = from.exists() && !(job.map_table && from.row >= job.limit);
    if (lane < min(depth, job.fan) && !left_out && exists) row = from.in(src.data);
    if (row && rank == job.own_rank) {
      const unsigned number = *reinterpret_cast<const unsigned*>(row);
      row = number < job.limit ? job.own.base + number * job.own.row_stride : nullptr;
    }
    sum = to.exists() ? to.in(job.dst.data) : nullptr;
  }
};

template <typename Pair>
__device__ uint4 add_vectors(const char* first, int stride, const float* weights, int terms) {
  VectorSum<Pair> total;
#pragma unroll 2
  for (int term = 0; term < terms; ++term) {
    total.add(*reinterpret_cast<const uint4*>(first + term * stride), weights[term]);
  }
  return total.rounded();
}

template <typename Pair>
__device__ __forceinline__ void tma_reduce(const Sum& job, int buffer_bytes, const Share& share,
                                           char* buffers, Loads& loads) {
  const int warp = threadIdx.x / kWarp, lane = threadIdx.x % kWarp, warps = share.warps;
  char* buffer = buffers + warp * buffer_bytes;
  float* weights = reinterpret_cast<float*>(buffers + warps * buffer_bytes) + warp * kWarp;
  const uint32_t barrier = loads.barrier;
  Side src = job.src;
  if (job.map_table) src.row_map += *job.map_table * (kLine / int{sizeof(int)});

  // Rows are cut only if there are fewer of them than warps.
  const int wanted = max(int(share.shares) * warps / max(items_of(job), 1), 1);
  const int piece_bytes = ceil_div(ceil_div(job.row_bytes, kStep), wanted) * kStep;
  const int pieces = ceil_div(job.row_bytes, piece_bytes);
  Run run(share, job, pieces, ceil_div(buffer_bytes, piece_bytes));
  if (!run.count) return;

  Term next(job, src, run.first_item, lane);
  for (int number = 0; run.count;) {
    const Term mine = next;
    const unsigned present = __ballot_sync(~0u, mine.row != nullptr);
    const int terms = __popc(present), place = __popc(present & ((1u << lane) - 1));
    const int each = buffer_bytes / max(terms, 1);
    const int stride = each < kStep ? each / kVector * kVector : each / kStep * kStep;
    const int first = (run.first_piece + number) % pieces * piece_bytes;
    const int last = min(first + piece_bytes, job.row_bytes);
    if (mine.row) weights[place] = mine.weight;
    for (int at = first; at < last; at += stride, loads.parity ^= 1) {
      const int bytes = min(stride, last - at);
      ptx::fence_async_proxy();  // TMA must not overtake this lane's reads of the buffer.
      __syncwarp();  // Every lane has read the buffer's last contents, and written its weight.
      ptx::barrier_arrive_expecting(barrier, mine.row ? bytes : 0);
      if (mine.row) {
        ptx::tma_load(ptx::shared_address(buffer + place * stride), mine.row + at, bytes, barrier);
      }
      if (at + stride >= last) {  // While the last loads are under way.
        if (++number == run.count) number = 0, run.advance();
        const int item = run.first_item + (run.first_piece + number) / pieces;
        if (run.count) next = Term(job, src, item, lane);
      }
      ptx::barrier_wait(barrier, loads.parity);
      for (int byte = lane * kVector; mine.sum && byte < bytes; byte += kStep) {
        *reinterpret_cast<uint4*>(mine.sum + at + byte) =
            add_vectors<Pair>(buffer + byte, stride, weights, terms);
      }
    }
    __syncwarp();  // Every lane has read the weights.
  }
}

#endif

}  // namespace moe_comm
