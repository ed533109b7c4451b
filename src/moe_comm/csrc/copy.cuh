// A row is cut into equal pieces, and each warp takes a run of pieces. Warps never wait for each
// other: while one waits for its load, the others' stores drain.
#pragma once

#include "rows.cuh"

namespace moe_comm {

struct Cut {
  int pieces;  // In a row.
  int piece_bytes;
  int batch;  // Pieces that a warp loads at once.
  int blocks;
  int warps;
};

struct Piece {
  int64_t item;
  int offset;
  int bytes;

  __device__ Piece(const Copy& job, const Cut& cut, const Run& run, int number) {
    item = run.first_item + (run.first_piece + number) / cut.pieces;
    offset = (run.first_piece + number) % cut.pieces * cut.piece_bytes;
    bytes = min(cut.piece_bytes, job.row_bytes - offset);
  }

  __device__ const char* source(const Copy& job) const {
    const Spot spot(job.src, item);
    return (spot.exists() ? spot.in(job.src.data) : job.zeros) + offset;
  }

  __device__ bool stays(const Copy& job) const {
    return job.own_peer >= 0 && job.dst.peers[item] == job.own_peer;
  }

  __device__ char* destination(const Copy& job, int copy) const {
    const Spot spot(job.dst, item * job.fan + copy);
    return spot.exists() ? spot.in(job.dst.data) + offset : nullptr;
  }
};

// Copies the scales of the rows that start within `count` pieces from `first`.
template <typename Scale>
__device__ void copy_scales_as(const Copy& job, const Cut& cut, const Run& run, int first,
                               int count) {
  constexpr int kPerLane = 2;
  const int begin = ceil_div(run.first_piece + first, cut.pieces);
  const int end = ceil_div(run.first_piece + first + count, cut.pieces);
  const int per_row = (job.scale_count + kPerLane - 1) / kPerLane;
  for (int i = threadIdx.x % kWarp; i < (end - begin) * per_row; i += kWarp) {
    const int64_t item = run.first_item + begin + i / per_row;
    const Spot from(job.src, item);
    Scale values[kPerLane] = {};
#pragma unroll
    for (int n = 0; n < kPerLane; ++n) {
      const int col = i % per_row + n * per_row;
      if (from.exists() && col < job.scale_count) {
        const char* cell = from.in(job.src.scales) + col * job.src.scales.col_stride;
        values[n] = *reinterpret_cast<const Scale*>(cell);
      }
    }
    for (int copy = 0; copy < job.fan; ++copy) {
      const Spot to(job.dst, item * job.fan + copy);
      if (!to.exists()) continue;
#pragma unroll
      for (int n = 0; n < kPerLane; ++n) {
        const int col = i % per_row + n * per_row;
        char* cell = to.in(job.dst.scales) + col * job.dst.scales.col_stride;
        if (col < job.scale_count) *reinterpret_cast<Scale*>(cell) = values[n];
      }
    }
  }
}

__device__ inline void copy_scales(const Copy& job, const Cut& cut, const Run& run, int first,
                                   int count) {
  switch (job.scale_bytes) {
    case 1:
      return copy_scales_as<uint8_t>(job, cut, run, first, count);
    case 2:
      return copy_scales_as<uint16_t>(job, cut, run, first, count);
    case 4:
      return copy_scales_as<uint32_t>(job, cut, run, first, count);
    case 8:
      return copy_scales_as<uint64_t>(job, cut, run, first, count);
  }
}

// For at most `sms` blocks. `buffer_bytes` is the shared memory for TMA, or zero for vector loads.
Cut cut_of(const Copy& job, int sms, int buffer_bytes);

#if __CUDA_ARCH__ >= 900

// TMA moves each piece through this warp's part of shared memory. The stores are left in flight.
__device__ __forceinline__ void tma_copy(const Copy& job, const Cut& cut, const Share& share,
                                         char* buffers, Loads& loads) {
  const int warp = threadIdx.x / kWarp, lane = threadIdx.x % kWarp;
  const uint32_t buffer = ptx::shared_address(buffers) + warp * cut.batch * cut.piece_bytes;
  const uint32_t barrier = loads.barrier;
  Run run(share, job, cut.pieces, cut.batch);
  for (int first = 0; run.count; loads.parity ^= 1) {
    // Addresses are looked up while the last batch's stores still read the buffer.
    const int count = min(cut.batch, run.count - first);
    const Piece mine(job, cut, run, first + min(lane, count - 1));
    const char* source = mine.source(job);
    const bool reads = lane < count && !mine.stays(job);
    ptx::tma_wait_read();
    __syncwarp();  // Any lane may have stored from the part that this lane overwrites.
    ptx::barrier_arrive_expecting(barrier, reads ? mine.bytes : 0);
    if (reads) ptx::tma_load(buffer + lane * cut.piece_bytes, source, mine.bytes, barrier);
    copy_scales(job, cut, run, first, count);  // While the loads are under way.

    for (int store = lane; store < count * job.fan; store += kWarp) {
      const int held = store / job.fan;
      const Piece piece(job, cut, run, first + held);
      char* destination = piece.destination(job, store % job.fan);
      ptx::barrier_wait(barrier, loads.parity);
      if (!destination) continue;
      if (piece.stays(job)) {
        *reinterpret_cast<int*>(destination) = Spot(job.src, piece.item).row;
      } else {
        ptx::tma_store(destination, buffer + held * cut.piece_bytes, piece.bytes);
      }
    }
    ptx::tma_commit();
    if ((first += count) == run.count) first = 0, run.advance();
  }
}

#endif

}  // namespace moe_comm
