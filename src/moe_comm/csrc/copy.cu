// A row is cut into equal pieces, and each warp takes a run of pieces. Warps never wait for each
// other: while one waits for its load, the others' stores drain.
#include <algorithm>

#include "launch.cuh"
#include "ptx.cuh"
#include "rows.cuh"

namespace moe_comm {
namespace {

constexpr int kLargestPiece = 8192;
constexpr int kVectorsInFlight = 8;

struct Cut {
  int pieces;  // In a row.
  int piece_bytes;
  int batch;  // Pieces that a warp loads at once.
};

__device__ Run run_of(const Copy& job, const Cut& cut) {
  return job.bounds ? Run(job.bounds[0], job.bounds[1], cut.pieces) : Run(0, job.most, cut.pieces);
}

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

__device__ void copy_scales(const Copy& job, const Cut& cut, const Run& run, int first, int count) {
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

// SM90 and later: TMA moves each piece through this warp's part of shared memory.
__global__ void __launch_bounds__(kMostWarps* kWarp, 1)
    tma_copy_kernel(const __grid_constant__ Copy job, const Cut cut) {
#if __CUDA_ARCH__ >= 900
  extern __shared__ __align__(128) char buffers[];
  __shared__ uint64_t barriers[kMostWarps];
  const int warp = threadIdx.x / kWarp, lane = threadIdx.x % kWarp;
  const uint32_t barrier = ptx::shared_address(barriers + warp);
  const uint32_t buffer = ptx::shared_address(buffers) + warp * cut.batch * cut.piece_bytes;
  if (lane == 0) ptx::barrier_init(barrier, kWarp);
  ptx::griddep_wait();
  ptx::griddep_launch_dependents();
  const Run run = run_of(job, cut);

  uint32_t parity = 0;
  for (int first = 0; first < run.count; first += cut.batch, parity ^= 1) {
    // Addresses are looked up while the last batch's stores still read the buffer.
    const int count = min(cut.batch, run.count - first);
    const Piece mine(job, cut, run, first + min(lane, count - 1));
    const char* source = mine.source(job);
    const bool loads = lane < count && !mine.stays(job);
    ptx::tma_wait_read();
    __syncwarp();  // Any lane may have stored from the part that this lane overwrites.
    ptx::barrier_arrive_expecting(barrier, loads ? mine.bytes : 0);
    if (loads) ptx::tma_load(buffer + lane * cut.piece_bytes, source, mine.bytes, barrier);
    copy_scales(job, cut, run, first, count);  // While the loads are under way.

    for (int store = lane; store < count * job.fan; store += kWarp) {
      const int held = store / job.fan;
      const Piece piece(job, cut, run, first + held);
      char* destination = piece.destination(job, store % job.fan);
      ptx::barrier_wait(barrier, parity);
      if (!destination) continue;
      if (piece.stays(job)) {
        *reinterpret_cast<int*>(destination) = Spot(job.src, piece.item).row;
      } else {
        ptx::tma_store(destination, buffer + held * cut.piece_bytes, piece.bytes);
      }
    }
    ptx::tma_commit();
  }
  // The end of the kernel completes local stores. Those to peers are waited for, ahead of a flag.
  job.dst.table ? ptx::tma_wait() : ptx::tma_wait_read();
#endif
}

// Any GPU and any alignment: pieces pass through registers.
template <typename Vector>
__global__ void __launch_bounds__(kMostWarps* kWarp, 1)
    vector_copy_kernel(const __grid_constant__ Copy job, const Cut cut) {
  const int lane = threadIdx.x % kWarp;
  ptx::griddep_wait();
  ptx::griddep_launch_dependents();
  const Run run = run_of(job, cut);
  for (int number = 0; number < run.count; ++number) {
    const Piece piece(job, cut, run, number);
    const auto* source = reinterpret_cast<const Vector*>(piece.source(job));
    const int vectors = piece.bytes / int(sizeof(Vector));
    for (int first = lane; first < vectors; first += kWarp * kVectorsInFlight) {
      Vector values[kVectorsInFlight];
#pragma unroll
      for (int n = 0; n < kVectorsInFlight; ++n) {
        if (first + n * kWarp < vectors) values[n] = source[first + n * kWarp];
      }
      for (int copy = 0; copy < job.fan; ++copy) {
        auto* destination = reinterpret_cast<Vector*>(piece.destination(job, copy));
        if (!destination) continue;
#pragma unroll
        for (int n = 0; n < kVectorsInFlight; ++n) {
          if (first + n * kWarp < vectors) destination[first + n * kWarp] = values[n];
        }
      }
    }
  }
  copy_scales(job, cut, run, 0, run.count);
}

using Kernel = void (*)(Copy, Cut);

// By the base-2 logarithm of the alignment.
constexpr Kernel kVectorKernels[] = {vector_copy_kernel<uint8_t>, vector_copy_kernel<uint16_t>,
                                     vector_copy_kernel<uint32_t>, vector_copy_kernel<uint2>,
                                     vector_copy_kernel<uint4>};

int log2_alignment(const Copy& job) {
  uint64_t bits = 16 | job.row_bytes;
  for (const Plane& plane : {job.src.data, job.dst.data}) {
    bits |= reinterpret_cast<uintptr_t>(plane.base) | plane.row_stride | plane.group_stride;
  }
  return __builtin_ctzll(bits);
}

}  // namespace

RowCopy::RowCopy(int sms, bool use_pdl, bool tma) : sms_(sms), use_pdl_(use_pdl) {
  for (Kernel kernel : kVectorKernels) load(kernel);
  if (tma) buffer_bytes_ = reserve_shared(tma_copy_kernel);
}

void RowCopy::run(const Copy& job, cudaStream_t stream) const {
  if (job.most == 0) return;
  const int alignment = log2_alignment(job);
  const bool tma = buffer_bytes_ && alignment == 4;
  if (job.own_peer >= 0 && !tma)
    throw std::invalid_argument("only a TMA copy can leave rows in place");
  Cut cut;
  const int64_t even_share = ceil_div(job.row_bytes, ceil_div(job.row_bytes, kLargestPiece));
  cut.piece_bytes = int(ceil_div(even_share, kLine) * kLine);
  cut.pieces = int(ceil_div(job.row_bytes, cut.piece_bytes));
  const int64_t total = int64_t(job.most) * cut.pieces;
  if (total > UINT32_MAX) throw std::invalid_argument("a round is too large; lower max_tokens");
  const int blocks = int(std::min<int64_t>(sms_, total));
  const int64_t per_block = ceil_div(total, blocks);
  // As many pieces are in flight as there is room for, and work.
  const int64_t room = tma ? std::min<int64_t>(buffer_bytes_ / cut.piece_bytes, per_block)
                           : std::min<int64_t>(kMostWarps, per_block);
  cut.batch = int(std::min<int64_t>(ceil_div(room, kMostWarps), kWarp));
  const int warps = int(std::min<int64_t>(room / cut.batch, kMostWarps));
  // Over half of an SM's shared memory, or blocks would crowd onto the SMs that are free first.
  const int least_bytes = buffer_bytes_ * 9 / 16;
  const int shared_bytes = tma ? std::max(warps * cut.batch * cut.piece_bytes, least_bytes) : 0;
  launch(tma ? tma_copy_kernel : kVectorKernels[alignment], blocks, warps * kWarp, shared_bytes,
         use_pdl_, stream, job, cut);
}

}  // namespace moe_comm
