#include <algorithm>

#include "copy.cuh"

namespace moe_comm {
namespace {

constexpr int kLargestPiece = 8192;
constexpr int kVectorsInFlight = 8;

// SM90 and later.
__global__ void __launch_bounds__(kMostWarps* kWarp, 1)
    tma_copy_kernel(const __grid_constant__ Copy job, const Cut cut) {
#if __CUDA_ARCH__ >= 900
  extern __shared__ __align__(128) char buffers[];
  Loads loads;
  ptx::griddep_wait();
  ptx::griddep_launch_dependents();
  tma_copy(job, cut, Share::by_block(), buffers, loads);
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
  Run run(Share::by_block(), job, cut.pieces, ceil_div(kLargestPiece, cut.piece_bytes));
  for (int number = 0; run.count;) {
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
    if (++number < run.count) continue;
    copy_scales(job, cut, run, 0, run.count);
    number = 0, run.advance();
  }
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

Cut cut_of(const Copy& job, int sms, int buffer_bytes) {
  Cut cut;
  const int64_t even_share = ceil_div(job.row_bytes, ceil_div(job.row_bytes, kLargestPiece));
  cut.piece_bytes = int(ceil_div(even_share, kLine) * kLine);
  cut.pieces = int(ceil_div(job.row_bytes, cut.piece_bytes));
  const int64_t total = int64_t(job.most) * cut.pieces;
  if (total > UINT32_MAX) throw std::invalid_argument("a round is too large; lower max_tokens");
  cut.blocks = int(std::min<int64_t>(sms, total));
  const int64_t per_block = ceil_div(total, cut.blocks);
  // As many pieces are in flight as there is room for, and work.
  const int64_t room =
      std::min<int64_t>(buffer_bytes ? buffer_bytes / cut.piece_bytes : kMostWarps, per_block);
  cut.batch = int(std::min<int64_t>(ceil_div(room, kMostWarps), kWarp));
  cut.warps = int(std::min<int64_t>(room / cut.batch, kMostWarps));
  return cut;
}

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
  const Cut cut = cut_of(job, sms_, tma ? buffer_bytes_ : 0);
  // Over half of an SM's shared memory, or blocks would crowd onto the SMs that are free first.
  const int least_bytes = buffer_bytes_ * 9 / 16;
  const int shared_bytes = tma ? std::max(cut.warps * cut.batch * cut.piece_bytes, least_bytes) : 0;
  launch(tma ? tma_copy_kernel : kVectorKernels[alignment], cut.blocks, cut.warps * kWarp,
         shared_bytes, use_pdl_, stream, job, cut);
}

}  // namespace moe_comm
