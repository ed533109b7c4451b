// The expert rank's half of a decode dispatch. Each block adds up the owners' counts for itself.
// Each warp then takes a run of pieces of rows, and places the tokens whose first piece it has.
#include "decode.cuh"
#include "launch.cuh"

namespace moe_comm {
namespace {

// The words of a header and of a record (formats/routing.py).
constexpr int kRecords = 1, kCounts = 5;
constexpr int kToken = 0, kDstIndex = 1, kSlots = 3;

constexpr int kVectors = 7;  // That a lane has in flight.

// Prefix sums, in shared memory.
struct Starts {
  int* of_owner;   // [R + 1]: each owner's first token.
  int* of_expert;  // [L + 1]: each expert's first row, in the expert layout.
  int* total;      // [L]: each expert's rows.
  int* within;     // [R, L]: those of them that come from lower owners.

  __device__ Starts(int* words, int ranks, int experts)
      : of_owner(words),
        of_expert(of_owner + ranks + 1),
        total(of_expert + experts + 1),
        within(total + experts) {}

  static int bytes(int ranks, int experts) { return (ranks + 2) * (experts + 1) * sizeof(int); }
};

// One warp turns `n` sizes into where each starts, and then where the last one ends.
template <typename Size>
__device__ void prefix_sums(int* starts, int n, Size size_of) {
  const int lane = threadIdx.x % kWarp;
  int carry = 0;
  for (int first = 0; first < n; first += kWarp) {
    const int size = first + lane < n ? size_of(first + lane) : 0;
    int sum = size;
    for (int step = 1; step < kWarp; step *= 2) {
      const int lower = __shfl_up_sync(~0u, sum, step);
      if (lane >= step) sum += lower;
    }
    if (first + lane < n) starts[first + lane] = carry + sum - size;
    carry += __shfl_sync(~0u, sum, kWarp - 1);
  }
  if (lane == 0) starts[n] = carry;
}

template <typename Header>
__device__ void add_up(const Receive& job, const Starts& starts, int ranks, Header header_of) {
  const int warp = threadIdx.x / kWarp, experts = job.experts;
  if (warp == kWarps - 2) {
    prefix_sums(starts.of_owner, ranks, [&](int owner) { return header_of(owner)[kRecords]; });
  }
  for (int cell = threadIdx.x; cell < ranks * experts; cell += kThreads) {
    starts.within[cell] = header_of(cell / experts)[kCounts + cell % experts];
  }
  __syncthreads();
  for (int expert = threadIdx.x; expert < experts; expert += kThreads) {
    int total = 0;
    for (int cell = expert; cell < ranks * experts; cell += experts) {
      const int count = starts.within[cell];
      starts.within[cell] = total, total += count;
    }
    starts.total[expert] = total;
  }
  __syncthreads();
  if (job.layout != kExpert) return;
  if (warp == 0) {
    prefix_sums(starts.of_expert, experts,
                [&](int expert) { return ceil_div(starts.total[expert], job.align) * job.align; });
  }
  __syncthreads();
}

// One warp writes the counts and offsets. They stop at the capacity, so experts stay in bounds.
__device__ void write_meta(const Receive& job, const Starts& starts, int ranks) {
  const int lane = threadIdx.x % kWarp, capacity = job.capacity;
  int needed = job.layout == kExpert ? starts.of_expert[job.experts] : 0;
  for (int expert = lane; expert < job.experts; expert += kWarp) {
    const int total = starts.total[expert];
    int room = job.layout == kRank ? total : capacity;
    if (job.layout == kBatched) needed = max(needed, total);
    if (job.layout == kExpert) {
      room = max(capacity - starts.of_expert[expert], 0);
      job.meta.offsets[expert] = min(starts.of_expert[expert + 1], capacity);
    }
    job.meta.counts[expert] = min(total, room);
    ptx::add_relaxed(job.seen + expert, total);
  }
  for (int owner = lane; job.layout == kRank && owner < ranks; owner += kWarp) {
    const int gap = job.pitch ? owner * job.pitch - starts.of_owner[owner] : 0;
    job.meta.offsets[owner] = min(starts.of_owner[owner + 1] + gap, capacity);
    needed = starts.of_owner[ranks];
  }
  needed = __reduce_max_sync(~0u, needed);
  if (lane != 0) return;
  job.maps.bounds[0] = 0, job.maps.bounds[1] = starts.of_owner[ranks];
  if (needed > capacity) ptx::store_relaxed(job.overflow, uint64_t(needed) << 32 | capacity);
}

__device__ void write_slot(const Receive& job, int64_t cell, int expert, float weight) {
  if (job.id_bytes == sizeof(int)) {
    reinterpret_cast<int*>(job.meta.topk_idx)[cell] = expert;
  } else {
    reinterpret_cast<int64_t*>(job.meta.topk_idx)[cell] = expert;
  }
  if (job.meta.topk_weights) job.meta.topk_weights[cell] = weight;
}

// In the rank layout, rows that no token fills select no expert. The warps with the least other
// work come first.
__device__ void blank_spare_rows(const Receive& job, const Starts& starts, int ranks, int blocks) {
  const int lane = threadIdx.x % kWarp, together = kWarp / job.top_k;
  const int me = (kWarps - 1 - threadIdx.x / kWarp) * blocks + blockIdx.x;
  const int slot = lane % job.top_k, first = job.pitch ? 0 : starts.of_owner[ranks];
  if (lane / job.top_k == together) return;
  for (int row = first + me * together + lane / job.top_k; row < job.capacity;
       row += kWarps * blocks * together) {
    if (job.pitch) {
      const int* bounds = starts.of_owner + row / job.pitch;
      if (row % job.pitch < bounds[1] - bounds[0]) continue;
    }
    write_slot(job, int64_t(row) * job.top_k + slot, -1, 0);
  }
}

// The last owner whose tokens start at or before `item`.
__device__ int owner_of(const Starts& starts, int ranks, int item) {
  int owner = 0;
  for (int first = threadIdx.x % kWarp; first - threadIdx.x % kWarp < ranks; first += kWarp) {
    owner += __popc(__ballot_sync(~0u, first < ranks && starts.of_owner[first + 1] <= item));
  }
  return owner;
}

// Returns the row of this lane's slot, or -1. If `keep`, it writes the token's part of the plan.
__device__ int place(const Receive& job, const Starts& starts, const int* record, int owner,
                     int item, bool keep) {
  const int lane = threadIdx.x % kWarp, top_k = job.top_k, slot = min(lane, top_k - 1);
  const int token = record[kToken], dst_index = record[kDstIndex];
  const int expert = record[kSlots + slot], position = record[kSlots + top_k + slot];
  const float weight = __int_as_float(record[kSlots + 2 * top_k + slot]);
  const bool here = lane < top_k && expert >= 0;
  const RecvMaps& maps = job.maps;
  if (keep && lane == 0) {
    maps.owners[item] = owner, maps.tokens[item] = maps.origins[item] = token;
    maps.inbox_rows[item] = token * job.fanout + dst_index;
  }
  if (job.layout == kRank) {
    int row = job.pitch ? owner * job.pitch + item - starts.of_owner[owner] : item;
    if (row >= job.capacity) row = -1;
    if (keep && lane == 0)
      maps.num_valid[item] = 1, maps.rows[item] = row, maps.slots[item] = dst_index;
    if (keep && lane < top_k && row >= 0) {
      write_slot(job, int64_t(row) * top_k + lane, expert, here ? weight : 0);
    }
    return lane == 0 ? row : -1;
  }
  int row = -1;
  if (here) {
    row = starts.within[owner * job.experts + expert] + position;
    if (job.layout == kExpert) row += starts.of_expert[expert];
    row = row >= job.capacity ? -1 : row + (job.layout == kBatched ? expert * job.capacity : 0);
  }
  // Used entries move to the front, in slot order, and the others follow.
  const unsigned used = __ballot_sync(~0u, here);
  const int before = __popc(used & ((1u << lane) - 1)), depth = __popc(used);
  if (keep && lane < top_k) {
    const int64_t cell = int64_t(item) * top_k + (here ? before : depth + lane - before);
    maps.rows[cell] = row, maps.slots[cell] = lane;
    if (maps.weights) maps.weights[cell] = weight;
    if (lane == 0) maps.num_valid[item] = depth;
  }
  return row;
}

// Copies one of a token's pieces, and a share of its scales, to each lane's `row`.
__device__ void pull(const Receive& job, int64_t shift, int token, int row, int piece, int pieces) {
  const int lane = threadIdx.x % kWarp, first = piece * kVectors * kStep + lane * kVector;
  const char* source = job.src.base + shift + token * job.src.row_stride + first;
  const int* scales =
      reinterpret_cast<const int*>(job.src_scales.base + shift + token * job.src.row_stride);
  const unsigned rows = __ballot_sync(~0u, row >= 0);
  uint4 values[kVectors] = {};
#pragma unroll
  for (int n = 0; n < kVectors; ++n) {
    if (first + n * kStep < job.row_bytes) values[n] = ptx::load_vector(source + n * kStep);
  }
  const int col = piece * kWarp + lane;
  const int scale = col < job.scale_count ? scales[col] : 0;
  for (unsigned left = rows; left; left &= left - 1) {
    const int to = __shfl_sync(~0u, row, __ffs(left) - 1);
    char* destination = row_in(job.dst, to) + first;
#pragma unroll
    for (int n = 0; n < kVectors; ++n) {
      if (first + n * kStep < job.row_bytes)
        *reinterpret_cast<uint4*>(destination + n * kStep) = values[n];
    }
#pragma unroll 1
    for (int at = col; at < job.scale_count; at += pieces * kWarp) {
      char* cell = row_in(job.dst_scales, to) + at * job.dst_scales.col_stride;
      *reinterpret_cast<int*>(cell) = at == col ? scale : scales[at];
    }
  }
}

__global__ void __launch_bounds__(kThreads, 2)
    receive_kernel(const __grid_constant__ Signals s, const __grid_constant__ Receive job) {
  extern __shared__ int words[];
  const Channel& channel = s.channels[kDispatch];
  ptx::griddep_wait();
  const Arrived arrived = signal_and_wait(s, channel, job.step, job.grid, [](int64_t) {});
  if (blockIdx.x >= arrived.blocks) return;
  const int64_t bank = bank_line(channel, arrived.count() - 1);
  const int warp = threadIdx.x / kWarp, lane = threadIdx.x % kWarp;
  const auto routing_of = [&](int owner) {
    return job.routing + (bank + owner * job.step.routing_lines) * kLineWords;
  };
  // A small batch's records come with the headers, so that reading them takes no second trip.
  if (warp < s.ranks && lane < job.step.routing_lines)
    ptx::prefetch(routing_of(warp) + lane * kLineWords);
  if (threadIdx.x < s.ranks) ptx::prefetch(s.peer_lines + threadIdx.x);
  const Starts starts(words, s.ranks, job.experts);
  add_up(job, starts, s.ranks,
         [&](int owner) { return arrived.from(s, owner) ? routing_of(owner) : job.zeros; });

  const int pieces = max(ceil_div(job.row_bytes, kVectors * kStep), 1);
  const Run run(0, starts.of_owner[s.ranks], pieces, arrived.blocks);
  for (int item = run.first_item, piece = run.first_piece, left = run.count; left;
       ++item, piece = 0) {
    const int owner = owner_of(starts, s.ranks, item);
    const int64_t number = item - starts.of_owner[owner];
    const int* record = routing_of(owner) + job.records_at + number * (kSlots + 3 * job.top_k);
    const int64_t shift = (s.peer_lines[owner] + bank) * kLine;
    const int token = record[kToken], row = place(job, starts, record, owner, item, piece == 0);
    for (; piece < pieces && left; ++piece, --left) {
      if (job.row_bytes) pull(job, shift, token, row, piece, pieces);
    }
  }
  if (blockIdx.x == arrived.blocks - 1 && warp == kWarps - 2) write_meta(job, starts, s.ranks);
  if (job.layout == kRank) blank_spare_rows(job, starts, s.ranks, arrived.blocks);
}

}  // namespace

ReceiveKernel::ReceiveKernel(const Signals& signals, bool use_pdl)
    : signals(signals), use_pdl(use_pdl) {
  load(receive_kernel);
}

void ReceiveKernel::run(const Receive& job, cudaStream_t stream) const {
  launch(receive_kernel, job.grid.blocks, kThreads, Starts::bytes(signals.ranks, job.experts),
         use_pdl, stream, signals, job);
}

}  // namespace moe_comm
