// The expert rank's half of a decode dispatch. Each block reads the owners' counts for itself.
// Each warp then takes a run of pieces of rows. Loops are not unrolled: most of them turn once.
#include "decode.cuh"
#include "launch.cuh"

namespace moe_comm {
namespace {

// The words of a header and of a record (formats/routing.py).
constexpr int kRecords = 1, kCounts = 5;
constexpr int kToken = 0, kDstIndex = 1, kOrigin = 2, kSlots = 3;

constexpr int kVectors = 7;  // That a lane has in flight.

// The owners' counts, in shared memory.
struct Counts {
  int* starts;      // [R + 1]: each owner's first token.
  int* first_rows;  // [L + 1]: each expert's, in the expert layout.
  int* rows;        // [R, L]
  int experts;

  __device__ Counts(int* words, int ranks, int experts)
      : starts(words),
        first_rows(starts + ranks + 1),
        rows(first_rows + experts + 1),
        experts(experts) {}

  static int bytes(int ranks, int experts) {
    return ((ranks + 1) * (experts + 1) + 1) * sizeof(int);
  }

  // An expert's rows from the owners below one.
  __device__ int below(int owner, int expert) const {
    int total = 0;
#pragma unroll 1
    for (const int* cell = rows + expert; owner > 0; owner -= 2, cell += 2 * experts) {
      total += cell[0] + (owner > 1 ? cell[experts] : 0);
    }
    return total;
  }
};

// One warp turns `n` sizes into where each starts, and then where the last one ends.
template <typename Size>
__device__ void prefix_sums(int* starts, int n, Size size_of) {
  const int lane = threadIdx.x % kWarp;
  int carry = starts[0] = 0;
#pragma unroll 1
  for (int first = 0; first < n; first += kWarp) {
    int sum = first + lane < n ? size_of(first + lane) : 0;
#pragma unroll
    for (int step = 1; step < kWarp; step *= 2) {
      const int lower = __shfl_up_sync(~0u, sum, step);
      if (lane >= step) sum += lower;
    }
    if (first + lane < n) starts[first + lane + 1] = carry + sum;
    carry += __shfl_sync(~0u, sum, kWarp - 1);
  }
}

template <typename Messages>
__device__ void read_headers(const Place& job, const Counts& counts, int ranks,
                             const Messages& from) {
  const int warp = threadIdx.x / kWarp, lane = threadIdx.x % kWarp, warps = blockDim.x / kWarp;
  if (warp == warps - 2) {
    prefix_sums(counts.starts, ranks, [&](int owner) { return from.header(owner)[kRecords]; });
  }
#pragma unroll 1
  for (int owner = warp; owner < ranks; owner += warps) {
    const int* header = from.header(owner);
#pragma unroll 1
    for (int expert = lane; expert < job.experts; expert += kWarp) {
      counts.rows[owner * job.experts + expert] = header[kCounts + expert];
    }
  }
  __syncthreads();
  if (job.layout != kExpert) return;
  if (warp == 0) {
    prefix_sums(counts.first_rows, job.experts, [&](int expert) {
      return ceil_div(counts.below(ranks, expert), job.align) * job.align;
    });
  }
  __syncthreads();
}

// One warp writes the counts and offsets. They stop at the capacity, so experts stay in bounds.
__device__ void write_meta(const Place& job, const Counts& counts, int ranks) {
  const int lane = threadIdx.x % kWarp, capacity = job.capacity, tokens = counts.starts[ranks];
  int needed = job.layout == kExpert ? counts.first_rows[job.experts]
               : job.layout == kRank ? tokens
                                     : 0;
#pragma unroll 1
  for (int expert = lane; expert < job.experts; expert += kWarp) {
    const int total = counts.below(ranks, expert);
    int room = job.layout == kRank ? total : capacity;
    if (job.layout == kBatched) needed = max(needed, total);
    if (job.layout == kExpert) {
      room = max(capacity - counts.first_rows[expert], 0);
      job.meta.offsets[expert] = min(counts.first_rows[expert + 1], capacity);
    }
    job.meta.counts[expert] = min(total, room);
    ptx::add_relaxed(job.seen + expert, total);
  }
#pragma unroll 1
  for (int owner = lane; job.layout == kRank && owner < ranks; owner += kWarp) {
    const int gap = job.pitch ? owner * job.pitch - counts.starts[owner] : 0;
    job.meta.offsets[owner] = min(counts.starts[owner + 1] + gap, capacity);
  }
  needed = __reduce_max_sync(~0u, needed);
  if (lane != 0) return;
  job.maps.bounds[0] = 0, job.maps.bounds[1] = tokens;
  if (needed > capacity) ptx::store_relaxed(job.overflow, uint64_t(needed) << 32 | capacity);
}

__device__ void write_slot(const Place& job, int64_t cell, int expert, float weight) {
  if (job.id_bytes == sizeof(int)) {
    reinterpret_cast<int*>(job.meta.topk_idx)[cell] = expert;
  } else {
    reinterpret_cast<int64_t*>(job.meta.topk_idx)[cell] = expert;
  }
  if (job.meta.topk_weights) job.meta.topk_weights[cell] = weight;
}

// In the rank layout, rows that no token fills select no expert.
__device__ void blank_spare_rows(const Place& job, const Counts& counts, int ranks, int blocks) {
  const auto blank = [&](int64_t first_row, int64_t end_row, int me, int threads) {
#pragma unroll 1
    for (int64_t cell = first_row * job.top_k + me; cell < end_row * job.top_k; cell += threads) {
      write_slot(job, cell, -1, 0);
    }
  };
  if (!job.pitch) {
    const int me = blockIdx.x * blockDim.x + threadIdx.x;
    return blank(counts.starts[ranks], job.capacity, me, blocks * blockDim.x);
  }
#pragma unroll 1
  for (int owner = threadIdx.x / kWarp; owner < ranks; owner += blockDim.x / kWarp) {
    const int first = owner * job.pitch, used = counts.starts[owner + 1] - counts.starts[owner];
    blank(first + used, first + job.pitch, blockIdx.x * kWarp + threadIdx.x % kWarp,
          blocks * kWarp);
  }
}

// A received token. Each lane has one of its slots.
struct Token {
  const int* record;
  int owner, number;  // Its number among that owner's tokens here.
  int source;         // Its row in the outbox or node message.
  int expert, position;

  template <typename Messages>
  __device__ Token(const Place& job, const Counts& counts, int ranks, int item,
                   const Messages& from) {
    const int lane = threadIdx.x % kWarp, slot = min(lane, job.top_k - 1);
    owner = 0;
#pragma unroll 1
    for (int first = 0; first < ranks; first += kWarp) {
      const bool before = first + lane < ranks && counts.starts[first + lane + 1] <= item;
      owner += __popc(__ballot_sync(~0u, before));
    }
    number = item - counts.starts[owner];
    const int at = from.first_record(counts.starts[owner + 1] - counts.starts[owner]) + number;
    record = from.routing(owner) + job.records_at + int64_t(at) * (kSlots + 3 * job.top_k);
    source = record[kToken], position = record[kSlots + job.top_k + slot];
    expert = lane < job.top_k ? record[kSlots + slot] : -1;
  }

  // This lane's row, within its expert in the batched layout; or -1.
  __device__ int row(const Place& job, const Counts& counts, int item) const {
    int row = -1;
    if (job.layout == kRank) {
      if (threadIdx.x % kWarp == 0) row = job.pitch ? owner * job.pitch + number : item;
    } else if (expert >= 0) {
      row = counts.below(owner, expert) + position;
      if (job.layout == kExpert) row += counts.first_rows[expert];
    }
    return row < job.capacity ? row : -1;
  }
};

// Writes a token's part of the plan.
__device__ void place(const Place& job, const Counts& counts, const Token& token, int item) {
  const int lane = threadIdx.x % kWarp, top_k = job.top_k;
  const int dst_index = token.record[kDstIndex], origin = token.record[kOrigin];
  const float weight = __int_as_float(token.record[kSlots + 2 * top_k + min(lane, top_k - 1)]);
  const bool here = token.expert >= 0;
  const RecvMaps& maps = job.maps;
  int row = token.row(job, counts, item), depth = 1;
  if (job.layout == kRank) {
    row = __shfl_sync(~0u, row, 0);
    if (lane == 0) maps.rows[item] = row, maps.slots[item] = dst_index;
    if (lane < top_k && row >= 0)
      write_slot(job, int64_t(row) * top_k + lane, token.expert, here ? weight : 0);
  } else {
    // Used entries move to the front, in slot order, and the others follow.
    const unsigned used = __ballot_sync(~0u, here);
    const int before = __popc(used & ((1u << lane) - 1));
    depth = __popc(used);
    if (job.layout == kBatched && row >= 0) row += token.expert * job.capacity;
    if (lane < top_k) {
      const int cell = item * top_k + (here ? before : depth + lane - before);
      maps.rows[cell] = row, maps.slots[cell] = lane;
      if (maps.weights) maps.weights[cell] = weight;
    }
  }
  if (lane != 0) return;
  maps.owners[item] = token.owner, maps.tokens[item] = token.source, maps.origins[item] = origin;
  maps.inbox_rows[item] = token.source * job.fanout + dst_index, maps.num_valid[item] = depth;
}

// Copies one piece of a token, and a share of its scales, to each of its rows.
__device__ void pull(const Place& job, const Counts& counts, const Token& token, int item,
                     int64_t lines, int piece, int pieces) {
  const int lane = threadIdx.x % kWarp, first = piece * kVectors * kStep + lane * kVector;
  const int64_t offset = lines * kLine + token.source * job.src.row_stride;
  const int bytes = job.row_bytes - first, col = piece * kWarp + lane;
  uint4 values[kVectors] = {};
#pragma unroll
  for (int n = 0; n < kVectors; ++n) {
    if (n * kStep < bytes) values[n] = ptx::load_vector(job.src.base + offset + first + n * kStep);
  }
  const int* scales = reinterpret_cast<const int*>(job.src_scales.base + offset);
  const int scale = col < job.scale_count ? scales[col] : 0;
  const int row = token.row(job, counts, item);
#pragma unroll 1
  for (unsigned left = __ballot_sync(~0u, row >= 0); left; left &= left - 1) {
    const int to = __shfl_sync(~0u, row, __ffs(left) - 1);
    const int expert = __shfl_sync(~0u, token.expert, __ffs(left) - 1);
    const auto start = [&](const Plane& plane) {
      return plane.base + expert * plane.group_stride + to * plane.row_stride;
    };
    char* destination = start(job.dst) + first;
#pragma unroll
    for (int n = 0; n < kVectors; ++n) {
      if (n * kStep < bytes) *reinterpret_cast<uint4*>(destination + n * kStep) = values[n];
    }
#pragma unroll 1
    for (int at = col; at < job.scale_count; at += pieces * kWarp) {
      char* cell = start(job.dst_scales) + at * job.dst_scales.col_stride;
      *reinterpret_cast<int*>(cell) = at == col ? scale : scales[at];
    }
  }
}

// `from` says where each owner's header, records and rows are.
template <typename Messages>
__device__ void place_all(const Place& job, const Messages& from, int ranks, const Shares& shares,
                          bool late) {
  extern __shared__ int words[];
  const Counts counts(words, ranks, job.experts);
  const int pieces = shares.pieces - 1;  // Placing a token counts as its last piece.
  read_headers(job, counts, ranks, from);
#pragma unroll 1
  for (Pieces mine = shares.mine(counts.starts[ranks], late); mine.left; mine.next(shares.pieces)) {
    const Token token(job, counts, ranks, mine.item, from);
    if (mine.piece == pieces) {
      place(job, counts, token, mine.item);
    } else {
      pull(job, counts, token, mine.item, from.lines(token.owner), mine.piece, pieces);
    }
  }
  // With few pieces, the first warp has none.
  if (blockIdx.x == 0 && threadIdx.x < kWarp) write_meta(job, counts, ranks);
  if (job.layout == kRank) blank_spare_rows(job, counts, ranks, shares.blocks[late]);
}

// On one node, routing is pushed into this rank's bank, and rows stay in their owner's.
struct Outboxes {
  const Exchange& exchange;
  const Receive& job;
  const Arrived& arrived;
  int64_t bank;

  __device__ const int* routing(int owner) const {
    return job.place.routing + (bank + owner * job.step.routing_lines) * kLineWords;
  }
  __device__ const int* header(int owner) const {
    return arrived.from(exchange.s, owner) ? routing(owner) : job.zeros;
  }
  __device__ int first_record(int) const { return 0; }
  __device__ int64_t lines(int owner) const { return exchange.lines[owner] + bank; }
};

struct NodeMessages {
  const Unpack& job;

  __device__ const int* routing(int owner) const {
    return job.place.routing + lines(owner) * kLineWords;
  }
  __device__ const int* header(int owner) const { return routing(owner) + job.header_at; }
  __device__ int first_record(int records) const { return -records; }
  __device__ int64_t lines(int owner) const { return job.origins[owner]; }
};

__global__ void __launch_bounds__(kMostThreads, 1)
    receive_kernel(const __grid_constant__ Signals s, const __grid_constant__ Receive job,
                   const __grid_constant__ Shares shares) {
  const Exchange exchange(s, kDispatch);
  ptx::griddep_wait();
  exchange.run(
      job.step, shares, [] {},
      [&](const Arrived& arrived) {
        const int64_t bank = bank_line(exchange.channel, arrived.count() - 1);
        place_all(job.place, Outboxes{exchange, job, arrived, bank}, s.ranks, shares,
                  arrived.late());
      });
}

__global__ void __launch_bounds__(kMostThreads, 1)
    unpack_kernel(int ranks, const __grid_constant__ Unpack job,
                  const __grid_constant__ Shares shares) {
  ptx::griddep_wait();
  ptx::griddep_launch_dependents();
  const NodeMessages from{job};
  place_all(job.place, from, ranks, shares, false);
  if (blockIdx.x == 0 && threadIdx.x < ranks) {
    job.counts[2 + job.distances[threadIdx.x]] = from.header(threadIdx.x)[kRecords];
  }
}

template <typename Kernel, typename... Args>
void launch_place(Kernel kernel, const Place& job, int ranks, bool use_pdl, cudaStream_t stream,
                  const Args&... args) {
  launch(kernel, job.grid.blocks, job.grid.threads, Counts::bytes(ranks, job.experts), use_pdl,
         stream, args..., Shares(job.grid, ceil_div(job.row_bytes, kVectors * kStep) + 1));
}

}  // namespace

ReceiveKernel::ReceiveKernel(const Signals& signals, bool use_pdl)
    : signals(signals), use_pdl(use_pdl) {
  load(receive_kernel);
}

void ReceiveKernel::run(const Receive& job, cudaStream_t stream) const {
  launch_place(receive_kernel, job.place, signals.ranks, use_pdl, stream, signals, job);
}

UnpackKernel::UnpackKernel(int ranks, bool use_pdl) : ranks(ranks), use_pdl(use_pdl) {
  load(unpack_kernel);
}

void UnpackKernel::run(const Unpack& job, cudaStream_t stream) const {
  launch_place(unpack_kernel, job.place, ranks, use_pdl, stream, ranks, job);
}

}  // namespace moe_comm
