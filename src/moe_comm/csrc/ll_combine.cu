// A whole combine by the LL protocol: the push and the owner's sums in one launch.
#include "ll.cuh"
#include "sums.cuh"

namespace moe_comm {
namespace {

// The sum of the vectors that are `at` bytes into rows of cells.
template <typename Pair>
__device__ uint4 add_cells(const Signals& s, const Terms& terms, int at, unsigned flag) {
  VectorSum<Pair> total;
#pragma unroll 1
  for (int done = 0; done < terms.count; done += kVectors) {
    const Term* next = terms.list + done;
    const int left = terms.count - done;
    LLVector vectors[kVectors] = {};
    CellWait wait;
    int missing;
#pragma unroll 1
    do {
#pragma unroll
      for (int n = 0; n < kVectors; ++n) {
        if (n < left) vectors[n].load(LLRow{const_cast<char*>(next[n].row)}.vector(at));
      }
      missing = -1;
#pragma unroll
      for (int n = 0; n < kVectors; ++n) {
        if (n < left && vectors[n].lacks(flag)) missing = n;
      }
    } while (missing >= 0 && wait.goes_on(s, next[missing].rank));
#pragma unroll
    for (int n = 0; n < kVectors; ++n) {
      if (n == left) break;
      total.add(vectors[n].data(), next[n].weight);
    }
  }
  return total.rounded();
}

// `source` is that of this warp's first piece.
template <typename Pair>
__device__ void add_all(const Signals& s, const LLCombine& job, const Offer& offer,
                        const Shares& shares, Pieces mine, Source source) {
  const Sum& sum = job.collect.sum;
#pragma unroll 1
  while (mine.left) {
    const PlainRow out{sum.dst.data.base + mine.item * sum.dst.data.row_stride};
    const char* row = offer.bank() + position(sum, mine.item) * job.buffer.row_stride;
    const Terms terms({source.exists() ? row : nullptr, source.weight, source.rank});
    const int first = mine.piece * kStep + threadIdx.x % kWarp * kVector;
    const int end = min(mine.take(shares.pieces) * kStep, sum.row_bytes);
    if (mine.left) source.read(sum, mine.item);
#pragma unroll 1
    for (int at = first; at < end; at += kStep)
      out.store(at, add_cells<Pair>(s, terms, at, offer.flag));
  }
}

// How the warps share out the work.
struct Split {
  Shares pushes, pushes_alone, sums;
};

// `Pushed` is as for `push_pieces`.
template <typename Pair, typename Pushed>
__global__ void __launch_bounds__(kLLThreads, 2)
    ll_combine_kernel(const __grid_constant__ Signals s, const __grid_constant__ LLCombine job,
                      const __grid_constant__ Split split) {
  const Push& push = job.push;
  const Collect& owner = job.collect;
  Exchange exchange(s, kCombine, owner.step, owner.grid);
  Pieces mine =
      sends() ? split.pushes.mine(push.likely, false) : split.sums.mine(owner.sum.most, false);
  ptx::griddep_wait();
  const int items = push.sum.bounds[1];
  const int token = threadIdx.x < owner.room ? ptx::load_now(owner.maps.tokens + threadIdx.x) : 0;
  Result result{};
  Source source{};
  if (mine.left) sends() ? result.read(push, mine.item) : source.read(owner.sum, mine.item);
  Offer offer(exchange, kCombine, owner.step, job.buffer);
  offer.settle(items <= kLLThreads && (threadIdx.x >= items || token < job.buffer.tokens));
  const auto plainly = [&](const Shares& shares, const Pieces& pieces) {
    const Inboxes inboxes{push.sum.dst.data, push.sum.dst.table};
    if (!owner.in_place) push_pieces<Pushed>(push, shares, pieces, result, items, inboxes);
  };
  if (sends()) {
    const auto row_at = [&](int peer, int row) {
      return LLRow{offer.bank(peer) + row * job.buffer.row_stride, offer.flag};
    };
    return offer.send([&] { push_pieces<Pushed>(push, split.pushes, mine, result, items, row_at); },
                      [&] { plainly(split.pushes, mine); });
  }

  if (__builtin_expect(offer.is_taken(), true)) {
    return add_all<Pair>(s, job, offer, split.sums, mine, source);
  }
  if (blockIdx.x == 0) {
    if (offer.is_made) {
      const Pieces again = split.pushes_alone.mine(push.likely, false);
      if (again.left) result.read(push, again.item);
      plainly(split.pushes_alone, again);
    }
    offer.withdraw();
  }
  collect<Pair>(exchange, owner, split.sums, mine);
}

// By `Type`, and then by whether the push only copies.
constexpr void (*kKernels[][2])(Signals, LLCombine, Split) = {
    {ll_combine_kernel<__nv_bfloat162, __nv_bfloat162>, ll_combine_kernel<__nv_bfloat162, void>},
    {ll_combine_kernel<__half2, __half2>, ll_combine_kernel<__half2, void>},
    {ll_combine_kernel<float2, float2>, ll_combine_kernel<float2, void>}};

}  // namespace

LLCombineKernel::LLCombineKernel(const Signals& signals, bool use_pdl)
    : signals(signals), use_pdl(use_pdl) {
  for (auto both : kKernels) load(both[0]), load(both[1]);
}

void LLCombineKernel::run(const LLCombine& job, cudaStream_t stream) const {
  const Grid& grid = job.collect.grid;
  const Sum& sum = job.collect.sum;
  const int pushed = ceil_div(sum.row_bytes, kPushPiece), added = ceil_div(sum.row_bytes, kStep);
  launch(kKernels[sum.type][copies(job.push)], dim3(grid.blocks, kRoles), grid.threads, 0, use_pdl,
         stream, signals, job, Split{{grid, pushed}, {alone(), pushed}, {grid, added}});
}

}  // namespace moe_comm
