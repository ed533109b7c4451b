// The expert rank's half of a decode dispatch. Each block reads the owners' headers for itself, and
// its warps then take pieces of tokens. Loops are not unrolled: most of them turn once.
#pragma once

#include <algorithm>
#include <climits>
#include <numeric>

#include "decode.cuh"
#include "launch.cuh"

namespace moe_comm {
namespace {

// The words of a header and of a record (formats/routing.py).
constexpr int kRecords = 1, kCounts = 5;
constexpr int kToken = 0, kDstIndex = 1, kOrigin = 2, kSlots = 3;

constexpr int kVectors = 7;  // That a lane has in flight.

// Tokens go to a block's last warps first. Warp 0 polls, and these have other jobs.
constexpr int kMetaWarp = 1, kFirstBlankingWarp = 2;

// One piece of the token that has this number among its owner's here, if the owner has so many.
struct Unit {
  int piece, owner, number;
};

// Deals units to warps in turn: by piece, then by owner, then by number. A warp thus knows its
// first unit before the message arrives, and can read that record together with the headers.
struct Deal {
  int pieces, ranks;
  int warps[2];  // That take units: if every peer is on time, and if not.
  Unit steps[2];
  unsigned per_header;  // One over a header's words, as a fraction of 2^32.

  Deal(const Place& job, int ranks)
      : pieces(std::max(
            {ceil_div(job.row_bytes, kVectors * kStep), ceil_div(job.scale_count, kWarp), 1})),
        ranks(ranks),
        per_header(~0u / (kCounts + job.experts) + 1) {
    for (int late : {0, 1}) {
      // With no common factor, a warp meets every owner, however few of them have tokens.
      int& n = warps[late] = working(job.grid, late) * job.grid.threads / kWarp;
      while (std::gcd(n, pieces * ranks) > 1) --n;
      steps[late] = unit(n);
    }
  }

  __host__ __device__ Unit unit(unsigned n) const {
    return {int(n % pieces), int(n / pieces % ranks), int(n / pieces / ranks)};
  }

  __device__ Unit first(const Grid& grid, bool late) const {
    const int me =
        (blockDim.x / kWarp - threadIdx.x / kWarp) * working(grid, late) - 1 - blockIdx.x;
    return unsigned(me) < warps[late] ? unit(me) : Unit{0, 0, INT_MAX};
  }

  __device__ void advance(Unit& at, bool late) const {
    at.piece += steps[late].piece, at.owner += steps[late].owner, at.number += steps[late].number;
    if (at.piece >= pieces) at.piece -= pieces, ++at.owner;
    if (at.owner >= ranks) at.owner -= ranks, ++at.number;
  }
};

// The owners' headers, in shared memory.
struct Headers {
  int ranks, size;
  int* words;       // [R, size]
  int* first_rows;  // [L + 1]: each expert's, in the expert layout.

  __device__ Headers(int* words, int ranks, int experts)
      : ranks(ranks), size(kCounts + experts), words(words), first_rows(words + ranks * size) {}

  static int bytes(int ranks, int experts) {
    return (ranks * (kCounts + experts) + experts + 1) * sizeof(int);
  }

  __device__ int records(int owner) const { return words[owner * size + kRecords]; }

  // The sum of one word over the owners below one.
  __device__ int below(int owner, int word) const {
    int total = 0;
#pragma unroll 1
    for (const int* cell = words + word; owner > 0; owner -= 2, cell += 2 * size) {
      total += cell[0] + (owner > 1 ? cell[size] : 0);
    }
    return total;
  }

  // A whole warp calls these two.
  __device__ int records_below(int end) const {
    int total = 0;
#pragma unroll 1
    for (int owner = threadIdx.x % kWarp; owner < end; owner += kWarp) total += records(owner);
    return __reduce_add_sync(~0u, total);
  }

  __device__ int most_records() const {
    int most = 0;
#pragma unroll 1
    for (int owner = threadIdx.x % kWarp; owner < ranks; owner += kWarp) {
      most = max(most, records(owner));
    }
    return __reduce_max_sync(~0u, most);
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

template <Layout kLayout, typename Reader>
__device__ void read_headers(const Place& job, const Deal& deal, const Headers& headers,
                             const Reader& from) {
#pragma unroll 1
  for (int cell = threadIdx.x; cell < headers.ranks * headers.size; cell += blockDim.x) {
    const int owner = __umulhi(cell, deal.per_header);
    headers.words[cell] = from.header_word(owner, cell - owner * headers.size);
  }
  __syncthreads();
  if (kLayout != kExpert) return;
  if (threadIdx.x < kWarp) {
    prefix_sums(headers.first_rows, job.experts, [&](int expert) {
      return ceil_div(headers.below(headers.ranks, kCounts + expert), job.align) * job.align;
    });
  }
  __syncthreads();
}

// One warp writes the counts and offsets. They stop at the capacity, so experts stay in bounds.
template <Layout kLayout>
__device__ void write_meta(const Place& job, const Headers& headers) {
  const int lane = threadIdx.x % kWarp, capacity = job.capacity, ranks = headers.ranks;
  const int tokens = headers.records_below(ranks);
  int needed = kLayout == kExpert ? headers.first_rows[job.experts] : kLayout == kRank ? tokens : 0;
#pragma unroll 1
  for (int expert = lane; expert < job.experts; expert += kWarp) {
    const int total = headers.below(ranks, kCounts + expert);
    int room = kLayout == kRank ? total : capacity;
    if (kLayout == kBatched) needed = max(needed, total);
    if (kLayout == kExpert) {
      room = max(capacity - headers.first_rows[expert], 0);
      job.kept.offsets[expert] = job.meta.offsets[expert] =
          min(headers.first_rows[expert + 1], capacity);
    }
    job.kept.counts[expert] = job.meta.counts[expert] = min(total, room);
    ptx::add_relaxed(job.seen + expert, total);
  }
#pragma unroll 1
  for (int owner = lane; kLayout == kRank && owner < ranks; owner += kWarp) {
    const int first = job.pitch ? owner * job.pitch : headers.below(owner, kRecords);
    job.kept.offsets[owner] = job.meta.offsets[owner] =
        min(first + headers.records(owner), capacity);
  }
  needed = __reduce_max_sync(~0u, needed);
  if (lane != 0) return;
  job.maps.bounds[0] = 0, job.maps.bounds[1] = tokens;
  *job.kept.overflowed = needed > capacity;
  if (needed > capacity) ptx::store_relaxed(job.overflow, uint64_t(needed) << 32 | capacity);
}

__device__ void write_slot(const Place& job, int64_t cell, int expert, float weight) {
  if (job.id_bytes == sizeof(int)) {
    reinterpret_cast<int*>(job.meta.topk_idx)[cell] = expert;
  } else {
    reinterpret_cast<int64_t*>(job.meta.topk_idx)[cell] = expert;
  }
  job.kept.topk_idx[cell] = expert;
  if (job.meta.topk_weights) job.kept.topk_weights[cell] = job.meta.topk_weights[cell] = weight;
}

// In the rank layout, rows that no token fills select no expert.
__device__ void blank_spare_rows(const Place& job, const Headers& headers, int blocks) {
  const auto blank = [&](int64_t first_row, int64_t end_row, int me, int threads) {
#pragma unroll 1
    for (int64_t cell = first_row * job.top_k + me; cell < end_row * job.top_k; cell += threads) {
      write_slot(job, cell, -1, 0);
    }
  };
  if (!job.pitch) {
    const int me = threadIdx.x / kWarp * blocks * kWarp + blockIdx.x * kWarp + threadIdx.x % kWarp;
    return blank(headers.records_below(headers.ranks), job.capacity, me, blocks * blockDim.x);
  }
  const int warps = blockDim.x / kWarp - kFirstBlankingWarp;
#pragma unroll 1
  for (unsigned owner = threadIdx.x / kWarp - kFirstBlankingWarp; owner < headers.ranks;
       owner += warps) {
    const int first = owner * job.pitch;
    blank(first + headers.records(owner), first + job.pitch,
          blockIdx.x * kWarp + threadIdx.x % kWarp, blocks * kWarp);
  }
}

// A token's record. Each lane has one of its slots, and the first three a word of its head.
struct Record {
  int head, expert, position, weight;

  __host__ __device__ static int words(int top_k) { return kSlots + 3 * top_k; }

  template <typename Load>
  __device__ void read(int top_k, Load load) {
    const int lane = threadIdx.x % kWarp;
    const unsigned slot = kSlots + min(lane, top_k - 1);
    head = load(unsigned(min(lane, kSlots))), expert = load(slot);
    position = load(slot + top_k), weight = load(slot + 2 * top_k);
  }

  __device__ int word(int which) const { return __shfl_sync(~0u, head, which); }
};

// A received token.
template <Layout kLayout>
struct Token {
  int owner;
  int item;    // Its number in the plan.
  int expert;  // This lane's, or -1.
  int row;     // This lane's, within its expert in the batched layout; or -1.

  __device__ Token(const Place& job, const Headers& headers, const Unit& unit, const Record& record)
      : owner(unit.owner),
        item(headers.records_below(owner) + unit.number),
        expert(threadIdx.x % kWarp < job.top_k ? record.expert : -1),
        row(-1) {
    if (kLayout == kRank) {
      row = job.pitch ? owner * job.pitch + unit.number : item;
    } else if (expert >= 0) {
      row = headers.below(owner, kCounts + expert) + record.position;
      if (kLayout == kExpert) row += headers.first_rows[expert];
    }
    if (row >= job.capacity) row = -1;
  }
};

// Writes a token's part of the plan.
template <Layout kLayout>
__device__ void place(const Place& job, const Token<kLayout>& token, const Record& record) {
  const int lane = threadIdx.x % kWarp, top_k = job.top_k, item = token.item;
  const int source = record.head, dst_index = record.word(kDstIndex), origin = record.word(kOrigin);
  const float weight = __int_as_float(record.weight);
  const bool here = token.expert >= 0;
  const RecvMaps& maps = job.maps;
  int row = token.row, depth = 1;
  if (kLayout == kRank) {
    if (lane == 0) maps.rows[item] = row, maps.slots[item] = dst_index;
    if (lane < top_k && row >= 0)
      write_slot(job, int64_t(row) * top_k + lane, token.expert, here ? weight : 0);
  } else {
    // Used entries move to the front, in slot order, and the others follow.
    const unsigned used = __ballot_sync(~0u, here);
    const int before = __popc(used & ((1u << lane) - 1));
    depth = __popc(used);
    if (kLayout == kBatched && row >= 0) row += token.expert * job.capacity;
    if (lane < top_k) {
      const int cell = item * top_k + (here ? before : depth + lane - before);
      maps.rows[cell] = row, maps.slots[cell] = lane;
      if (maps.weights) maps.weights[cell] = weight;
    }
  }
  if (lane != kToken) return;
  maps.owners[item] = token.owner, maps.tokens[item] = source, maps.origins[item] = origin;
  maps.inbox_rows[item] = source * job.fanout + dst_index, maps.num_valid[item] = depth;
}

// One piece of a token's row, and a share of its scales.
struct Piece {
  int first = 0, col = 0;
  uint4 values[kVectors] = {};
  int scale = 0;

  Piece() = default;

  __device__ explicit Piece(int piece)
      : first(piece * kVectors * kStep + threadIdx.x % kWarp * kVector),
        col(piece * kWarp + threadIdx.x % kWarp) {}

  __device__ void load(const Place& job, int64_t lines, unsigned source) {
    const int64_t offset = lines * kLine + uint64_t(source) * unsigned(job.src.row_stride);
    const int bytes = job.row_bytes - first;
#pragma unroll
    for (int n = 0; n < kVectors; ++n) {
      if (n * kStep < bytes)
        values[n] = ptx::load_vector(job.src.base + offset + first + n * kStep);
    }
    if (col < job.scale_count)
      scale = reinterpret_cast<const int*>(job.src_scales.base + offset)[col];
  }

  // Writes it to each lane's row, in a batch that is `shift` bytes from this rank's.
  template <Layout kLayout>
  __device__ void store(const Place& job, int expert, int row, int64_t shift = 0) const {
    const int bytes = job.row_bytes - first;
    const unsigned lanes = kLayout == kRank ? 1 : ~0u;
    const auto offset_in = [&](const Plane& plane) {
      const int64_t group = kLayout == kBatched ? unsigned(expert) * plane.group_stride : 0;
      return shift + group + unsigned(row) * plane.row_stride;
    };
    const int64_t data_at = offset_in(job.dst), scales_at = offset_in(job.dst_scales);
#pragma unroll 1
    for (unsigned left = __ballot_sync(~0u, row >= 0) & lanes; left; left &= left - 1) {
      char* data = job.dst.base + __shfl_sync(~0u, data_at, __ffs(left) - 1) + first;
      char* cells = job.dst_scales.base + __shfl_sync(~0u, scales_at, __ffs(left) - 1);
#pragma unroll
      for (int n = 0; n < kVectors; ++n) {
        if (n * kStep < bytes) *reinterpret_cast<uint4*>(data + n * kStep) = values[n];
      }
      if (col < job.scale_count)
        *reinterpret_cast<int*>(cells + unsigned(col) * job.dst_scales.col_stride) = scale;
    }
  }
};

// Reads messages that have arrived whole. `from` says where each owner's header, records and rows
// are.
template <bool kReadsRows, typename Messages>
struct PlainReader {
  static constexpr bool kPulls = kReadsRows;
  const Place& job;
  const Messages& from;
  Record record{};

  __device__ int header_word(int owner, int word) const { return from.header(owner)[word]; }

  // A record beyond the owner's count is an old one, and goes unused.
  __device__ bool reads_ahead(const Unit& unit) const {
    return Messages::kFixedRecords && unit.number < job.most_records;
  }

  __device__ void begin(const Headers& headers, const Unit& unit) {
    const int at = from.first_record(headers, unit.owner) + unit.number;
    const int* words = from.routing(unit.owner) + job.records_at + at * Record::words(job.top_k);
    record.read(job.top_k, [&](unsigned word) { return words[word]; });
  }

  __device__ Piece finish(const Unit& unit) const {
    Piece piece(unit.piece);
    if (kPulls) piece.load(job, from.lines(unit.owner), record.word(kToken));
    return piece;
  }
};

// `unit` is this warp's first. The reader has a unit's record once it has finished that unit.
template <Layout kLayout, typename Reader>
__device__ void place_all(const Place& job, const Deal& deal, Reader reader, Unit& unit,
                          bool late) {
  extern __shared__ int words[];
  const Headers headers(words, deal.ranks, job.experts);
  bool has_begun = reader.reads_ahead(unit);
  if (has_begun) reader.begin(headers, unit);
  read_headers<kLayout>(job, deal, headers, reader);

  const int most = headers.most_records();
#pragma unroll 1
  for (; unit.number < most; deal.advance(unit, late), has_begun = false) {
    if (unit.number >= headers.records(unit.owner)) continue;
    if (!has_begun) reader.begin(headers, unit);
    const Piece piece = reader.finish(unit);
    const Token<kLayout> token(job, headers, unit, reader.record);
    if (unit.piece == 0) place(job, token, reader.record);
    if (Reader::kPulls) piece.store<kLayout>(job, token.expert, token.row);
  }
  if (blockIdx.x == 0 && threadIdx.x / kWarp == kMetaWarp) write_meta<kLayout>(job, headers);
  if (kLayout == kRank) blank_spare_rows(job, headers, working(job.grid, late));
}

// On one node, routing is pushed into this rank's bank, and rows stay in their owner's.
struct Outboxes {
  static constexpr bool kFixedRecords = true;  // Their place does not depend on their count.
  const Exchange& exchange;
  const Receive& job;
  const Arrived& arrived;

  __device__ const int* routing(int owner) const {
    const unsigned lines = owner * unsigned(job.step.routing_lines);
    return job.place.routing + (exchange.bank + lines) * kLineWords;
  }
  __device__ const int* header(int owner) const {
    return arrived.from(exchange.s, owner) ? routing(owner) : job.zeros;
  }
  __device__ int first_record(const Headers&, int) const { return 0; }
  __device__ int64_t lines(int owner) const { return exchange.lines[owner] + exchange.bank; }
};

// Takes the step and, if it waits, places the tokens. Call it after `griddep_wait`.
template <Layout kLayout, bool kPulls>
__device__ void receive(Exchange& exchange, const Receive& job, const Deal& deal) {
  const Grid& grid = job.place.grid;
  exchange.signal([] {});
  Unit unit = deal.first(grid, false);
  exchange.wait(true, [&](const Arrived& arrived) {
    if (arrived.late()) unit = deal.first(grid, true);
    const Outboxes from{exchange, job, arrived};
    place_all<kLayout>(job.place, deal, PlainReader<kPulls, Outboxes>{job.place, from}, unit,
                       arrived.late());
  });
}

template <typename Kernel, typename... Args>
void launch_place(Kernel kernel, const Place& job, int ranks, bool use_pdl, cudaStream_t stream,
                  int roles, const Args&... args) {
  launch(kernel, dim3(job.grid.blocks, roles), job.grid.threads, Headers::bytes(ranks, job.experts),
         use_pdl, stream, args..., Deal(job, ranks));
}

}  // namespace
}  // namespace moe_comm
