// Both halves of a decode combine. Each warp takes a run of pieces of sums. Its lanes each look up
// one term of a sum, and then all of them load every term.
#pragma once

#include <type_traits>

#include "decode.cuh"
#include "launch.cuh"
#include "pairs.cuh"

namespace moe_comm {
namespace {

constexpr int kVectors = 8;            // That a lane has in flight.
constexpr int kPushPiece = 2 * kStep;  // Up to four terms of it take one load's time.

// A warp's pieces of items, in order.
struct Pieces {
  int item, piece, left;

  // Moves on to the next item, and returns where this one's pieces end.
  __device__ int take(int pieces) {
    const int end = min(piece + left, pieces);
    left -= end - piece, piece = 0, ++item;
    return end;
  }
};

// Shares out pieces of items among warps. A single warp runs only a few hundred instructions in a
// microsecond, so the host makes the divisions.
struct Shares {
  int pieces;        // In an item.
  unsigned each[2];  // A warp's part, as a fraction of 2^32: if every peer is on time, and if not.

  Shares(const Grid& grid, int pieces) : pieces(pieces) {
    for (int late : {0, 1}) each[late] = ~0u / (working(grid, late) * grid.threads / kWarp) + 1;
  }

  __device__ Pieces mine(unsigned items, bool late) const {
    const unsigned me = blockIdx.x * (blockDim.x / kWarp) + threadIdx.x / kWarp;
    const uint64_t from = uint64_t(me * each[late]) * items;
    const uint64_t to = min(from + uint64_t(each[late]) * items, uint64_t(items) << 32);
    const int item = from >> 32, piece = __umulhi(from, pieces);
    return {item, piece, int(((to >> 32) - item) * pieces + __umulhi(to, pieces) - piece)};
  }
};

struct alignas(16) Term {
  const char* row;
  float weight;
  int rank;
};

// A row that a sum or a copy writes.
struct PlainRow {
  char* start;

  __device__ void store(int at, uint4 vector) const {
    *reinterpret_cast<uint4*>(start + at) = vector;
  }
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
  template <typename Pair, typename Row>
  __device__ void add(Row sum, int at) const {
    VectorSum<Pair> total;
#pragma unroll 1
    for (int done = 0; done < count; done += kVectors) {
      const Term* next = list + done;
      const int left = count - done;
      uint4 values[kVectors] = {};
#pragma unroll
      for (int n = 0; n < kVectors; ++n) {
        if (n < left) values[n] = ptx::load_vector(next[n].row + unsigned(at));
      }
#pragma unroll
      for (int n = 0; n < kVectors; ++n) {
        if (n == left) break;
        total.add(values[n], next[n].weight);
      }
    }
    sum.store(at, total.rounded());
  }

  // The same for several vectors, a step apart and before `end`, if there are at most kTerms.
  // Returns the bytes from `first` to the next vector.
  template <typename Pair, int kTerms, typename Row>
  __device__ int add_few(Row sum, int first, int end) const {
    constexpr int kAcross = kVectors / kTerms;
    const int bytes = end - first;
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
      if (v == 2 && bytes <= 2 * kStep) break;  // It was one piece.
      VectorSum<Pair> total;
#pragma unroll
      for (int n = 0; n < kTerms; ++n) {
        if (n < count) total.add(values[n][v], list[n].weight);
      }
      if (v * kStep < bytes) sum.store(first + v * kStep, total.rounded());
    }
    return kAcross * kStep;
  }

  // The same for as many vectors as the number of terms allows.
  template <typename Pair, typename Row>
  __device__ int add_some(Row sum, int first, int end) const {
    if (count <= 1) return add_few<Pair, 1>(sum, first, end);
    if (count <= 2) return add_few<Pair, 2>(sum, first, end);
    if (count <= 4) return add_few<Pair, 4>(sum, first, end);
    return add<Pair>(sum, first), kStep;
  }
};

// Copies vectors a step apart, up to `end`, or writes zeros if there is no source.
template <typename Row>
__device__ void copy_vectors(const char* source, Row destination, int first, int end) {
#pragma unroll 1
  for (; first < end; first += kVectors * kStep) {
    uint4 values[kVectors] = {};
#pragma unroll
    for (int n = 0, at = first; n < kVectors; ++n, at += kStep) {
      if (source && at < end) values[n] = ptx::load_vector(source + at);
    }
#pragma unroll
    for (int n = 0, at = first; n < kVectors; ++n, at += kStep) {
      if (at < end) destination.store(at, values[n]);
    }
  }
}

// Where this lane's term of an item is, in the maps.
__device__ int position(const Sum& sum, int item) {
  return item * sum.fan + min(int(threadIdx.x % kWarp), sum.fan - 1);
}

// What the plan says of one term of an expert rank's sum.
struct Result {
  int depth, from, to, slot, owner;
  float weight;

  __device__ void read(const Push& job, int item) {
    const Sum& sum = job.sum;
    const int at = position(sum, item);
    depth = sum.num_valid[item], from = sum.src.row_map[at], to = sum.dst.row_map[item];
    slot = job.slots ? job.slots[at] : 0, owner = sum.dst.peers[item];
    weight = sum.weights ? sum.weights[at] : sum.scale;
  }
};

// Writes this warp's pieces, which `result` has begun to read, to `row_at(owner, row)`. With no
// `Pair`, it copies each term: to its slot's row, or if there are no slots to the token's.
template <typename Pair, typename RowAt>
__device__ void push_pieces(const Push& job, const Shares& shares, Pieces mine, Result result,
                            int items, RowAt row_at) {
  const Sum& sum = job.sum;
  const int lane = threadIdx.x % kWarp;
  if (items > job.likely && (mine = shares.mine(items, false)).left) result.read(job, mine.item);
  if (!mine.left || mine.item >= items) return;
  mine.left = min(int64_t(mine.left), int64_t(items - mine.item) * shares.pieces - mine.piece);
#pragma unroll 1
  while (true) {
    const int first = mine.piece * kPushPiece + lane * kVector;
    const int end = min(mine.take(shares.pieces) * kPushPiece, sum.row_bytes);
    const bool present = lane < result.depth && result.from >= 0;
    const char* row = present ? row_in(sum.src.data, result.from) : nullptr;
    if constexpr (std::is_void_v<Pair>) {
#pragma unroll 1
      for (int entry = 0; entry < result.depth; ++entry) {
        const auto source = __shfl_sync(~0u, reinterpret_cast<uintptr_t>(row), entry);
        const int place = result.to * sum.fan + __shfl_sync(~0u, result.slot, entry);
        copy_vectors(reinterpret_cast<const char*>(source), row_at(result.owner, place), first,
                     end);
      }
    } else {
      const Terms terms({row, result.weight});
      const auto destination = row_at(result.owner, result.to);
#pragma unroll 1
      for (int at = first; at < end;) at += terms.add_some<Pair>(destination, at, end);
    }
    if (!mine.left) return;
    result.read(job, mine.item);
  }
}

bool copies(const Push& job) {
  return job.slots || (job.sum.fan == 1 && !job.sum.weights && job.sum.scale == 1);
}

// The rows of the owners' inboxes, which are `lines[owner]` away.
struct Inboxes {
  const Plane& plane;
  const int64_t* lines;

  __device__ PlainRow operator()(int owner, int row) const {
    return {plane.base + lines[owner] * kLine + row * plane.row_stride};
  }
};

// What the plan says of one entry of a received token.
struct Entry {
  int owner, token, depth, row, slot;

  __device__ void read(const Collect& job, int item, int entry) {
    const RecvMaps& maps = job.maps;
    owner = ptx::load_now(maps.owners + item), token = ptx::load_now(maps.tokens + item);
    depth = ptx::load_now(maps.num_valid + item);
    row = ptx::load_now(maps.rows + item * job.fan + entry);
    slot = ptx::load_now(maps.slots + item * job.fan + entry);
  }
};

// One block does the work of `send_row_indices`. Its first loads do not wait for the bounds.
__device__ void send_row_indices(const Exchange& exchange, const Collect& job) {
  const RecvMaps& maps = job.maps;
  const Channel& channel = exchange.s.channels[kCombine];
  // Two threads share a token that has several entries. The first warps, which poll, come last.
  const int shared = job.fan > 1, me = blockDim.x - 1 - threadIdx.x, step = blockDim.x >> shared;
  int item = me >> shared;
  Entry entry{};
  if (item < job.room) entry.read(job, item, me & shared);
  const int end = maps.bounds[1];
  const int64_t bank = bank_line(channel, ptx::load_relaxed(channel.sent));
#pragma unroll 1
  while (item < end) {
    int* cells = const_cast<int*>(job.sum.src.row_map) + entry.token * job.sum.fan +
                 (exchange.lines[entry.owner] + bank) * kLineWords;
    const int first = item * job.fan, last = first + entry.depth;
#pragma unroll 1
    for (int next = first + (me & shared) + 2; next - 2 < last; next += 2) {
      cells[entry.slot] = entry.row < 0 ? -1 : entry.row + job.first_row;
      if (next < last) entry.row = maps.rows[next], entry.slot = maps.slots[next];
    }
    if ((item += step) < end) entry.read(job, item, me & shared);
  }
  __syncthreads();
}

// What the plan says of one term of an owner's sum.
struct Source {
  int depth, rank;
  float weight;

  __device__ void read(const Sum& sum, int item) {
    depth = sum.num_valid ? sum.num_valid[item] : sum.fan;
    rank = sum.ranks[position(sum, item)];
    weight = sum.weights ? sum.weights[position(sum, item)] : sum.scale;
  }

  __device__ bool exists() const { return threadIdx.x % kWarp < depth && rank >= 0; }
};

// Where that term will be, as far as can be known before the message arrives.
struct Lookup {
  Term known{};                      // In place, its row is the first of its rank's.
  const unsigned* number = nullptr;  // In place: where that rank sends the row's number.
  int rank = 0;

  __device__ Lookup(const Exchange& exchange, const Collect& job, const Source& source, int item) {
    if (!source.exists()) return;
    const Side& src = job.sum.src;
    const int at = position(job.sum, item);
    rank = source.rank, known.weight = source.weight;
    if (job.in_place) {
      known.row = src.data.base + exchange.lines[rank] * kLine;
      number = reinterpret_cast<const unsigned*>(src.row_map) + exchange.bank * kLineWords + at;
    } else {
      known.row = src.data.base + exchange.bank * kLine + at * src.data.row_stride;
    }
  }

  __device__ Term term(const Signals& s, const Sum& sum, const Arrived& arrived) const {
    if (!arrived.from(s, rank)) return {};
    if (!number) return known;
    const unsigned row = *number;
    return {row < sum.limit ? known.row + row * sum.src.data.row_stride : nullptr, known.weight};
  }
};

// Takes the step and, if it waits, makes the owner's sums. Call it after `griddep_wait`.
template <typename Pair>
__device__ void collect(Exchange& exchange, const Collect& job, const Shares& shares, Pieces mine) {
  const Sum& sum = job.sum;
  const Signals& s = exchange.s;
  Source source{};
  if (mine.left) source.read(sum, mine.item);
  exchange.signal([&] {
    if (job.in_place) send_row_indices(exchange, job);
  });
  Lookup lookup(exchange, job, source, mine.item);
  exchange.wait(false, [&](const Arrived& arrived) {
    if (arrived.late() && (mine = shares.mine(sum.most, true)).left) {
      source.read(sum, mine.item);
      lookup = {exchange, job, source, mine.item};
    }
    while (mine.left) {
      const PlainRow out{sum.dst.data.base + mine.item * sum.dst.data.row_stride};
      const int first = mine.piece * kStep + threadIdx.x % kWarp * kVector;
      const int end = min(mine.take(shares.pieces) * kStep, sum.row_bytes);
      const Terms terms(lookup.term(s, sum, arrived));
      source = {};
      if (mine.left) source.read(sum, mine.item);
#pragma unroll 1
      for (int at = first; at < end; at += kStep) terms.add<Pair>(out, at);
      lookup = {exchange, job, source, mine.item};
    }
  });
}

}  // namespace
}  // namespace moe_comm
