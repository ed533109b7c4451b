#include <algorithm>
#include <network.cuh>

#include "flags.cuh"
#include "launch.cuh"
#include "rdma.h"

namespace moe_comm {
namespace {

constexpr int kThreads = 256;

// A rank that has met a fatal fault sends this and its cause in place of a tag. So a rank which
// cannot see the silent one still names it, and takes no partial sum for a whole one.
constexpr int kAlarm = 1 << 23;
constexpr int kCauseShift = 16;  // Below it is the rank.

__device__ uint64_t flag_value(const Network& n, uint64_t message, int tag) {
  const uint64_t culprit = *n.culprit;
  return stamp(message + 1) | (culprit ? culprit : tag);
}

__device__ int64_t bank_line(const Link& link, uint64_t message) {
  return int64_t(message % link.banks) * link.bank_lines;
}

// Puts may overtake each other, so each bank has flags of its own.
__device__ uint64_t* flag_of(const Network& n, const Link& link, uint64_t message, int distance) {
  return moved(link.arrived, int64_t(message % link.banks) * n.nodes + distance);
}

__device__ void point(const Network& n, const Link& link, int64_t* table, uint64_t message) {
  for (int i = threadIdx.x; i <= n.nodes * n.seats; i += blockDim.x) {
    table[i] = link.first_table[i] + bank_line(link, message);
  }
}

__device__ void add(uint64_t* total, uint64_t amount) {
  atomicAdd(reinterpret_cast<unsigned long long*>(total), amount);
}

__global__ void post_kernel(const __grid_constant__ Network n, int which, int tag,
                            const int* counts, const int* leads, int row_bytes) {
  const Link& link = n.links[which];
  ptx::await_earlier();
  ptx::admit_next();
  const uint64_t message = *link.sent, value = flag_value(n, message, tag);
  char* origin = n.heap + (link.first_table[n.nodes * n.seats] + bank_line(link, message)) * kLine;
  for (int distance = 1 + blockIdx.x; distance < n.nodes; distance += gridDim.x) {
    const int pe = n.ranks[distance * n.seats + n.seat], back = n.nodes - distance;
    if (n.skipped[pe]) continue;
    const int64_t lead = leads ? leads[distance] : 0, rows = int64_t(counts[distance]) * row_bytes;
    const auto slot = [&](int number) { return origin + number * link.slot_lines * kLine - lead; };
    network::put(slot(n.nodes - 1 + back), slot(distance), lead + rows,
                 flag_of(n, link, message, back), value, pe);
    if (threadIdx.x == 0) {
      add(n.puts + distance, 1);
      add(n.puts + n.nodes + distance, rows);
      add(n.puts + 2 * n.nodes + distance, lead);
    }
  }

  // The last block to get here moves on to the next message, since all have then read this one's.
  __syncthreads();
  auto* done = reinterpret_cast<unsigned*>(n.blocks_done);
  if (!__syncthreads_or(threadIdx.x == 0 && atomicInc(done, gridDim.x - 1) == gridDim.x - 1))
    return;
  point(n, link, link.write_table, message + 1);
  if (threadIdx.x == 0) {
    *link.sent = message + 1;
    if (message + 1 - *link.received > n.window) ptx::store_relaxed(n.reports.overrun, 1);
  }
}

__device__ void blame(const Network& n, int rank, int cause, bool fatal) {
  ptx::store_relaxed(n.skipped + rank, cause);
  ptx::store_relaxed(n.reports.silent + rank, cause);
  if (fatal) ptx::store_relaxed(n.culprit, kAlarm | cause << kCauseShift | rank);
}

// The flag of the message from `position`, or `own`. A relay that finds it set passes it on.
__device__ uint64_t poll(const Network& n, const Link& link, uint64_t message, int position,
                         uint64_t own) {
  if (position % n.seats != n.seat) return ptx::load_acquire(link.passed + position);
  uint64_t value = own;
  if (const int distance = position / n.seats) {
    uint64_t* flag = flag_of(n, link, message, distance);
    if (!network::reached(flag, stamp(message + 1))) return 0;
    value = ptx::load_relaxed(flag);
  }
  if (link.passed) {
    // What arrived, and what earlier kernels wrote, must be visible before the flags are.
    ptx::fence_system();
    for (int mate = 0; mate < n.seats; ++mate) {
      ptx::store_relaxed(moved(link.passed + position, n.mate_lines[mate]), value);
    }
  }
  return value;
}

// No thread dwells on one flag, so a late rank never holds up the passing on of another's.
__global__ void collect_kernel(const __grid_constant__ Network n, int which, int tag) {
  const Link& link = n.links[which];
  ptx::await_earlier();
  const uint64_t message = *link.received, due = stamp(message + 1);
  const uint64_t own = flag_value(n, message, tag);
  point(n, link, link.read_table, message);
  if (!link.arrived) point(n, link, link.write_table, message + 1);
  __syncthreads();

  uint32_t pending = 0;  // Bit i stands for position threadIdx.x + i * blockDim.x.
  for (int i = 0, position = threadIdx.x; position < n.nodes * n.seats; position += blockDim.x) {
    const bool sends =
        (position < n.seats || link.arrived) && (position % n.seats == n.seat || link.passed);
    pending |= uint32_t(sends) << i++;
  }
  bool failed = false;
  const Patience patience(link.timeout_ns, *n.failed_at);
  for (int64_t before = 0, now = 0; pending; before = now, now = patience.elapsed()) {
    for (uint32_t left = pending; left; left &= left - 1) {
      const int i = __ffs(left) - 1, position = threadIdx.x + i * blockDim.x;
      const int rank = n.ranks[position], seat = position % n.seats;
      // While its relay is late, nothing can be said of a rank.
      const bool hidden =
          position >= n.seats && seat != n.seat && ptx::load_relaxed(link.passed + seat) < due;
      const bool skipped = ptx::load_relaxed(n.skipped + (hidden ? n.ranks[seat] : rank));
      const uint64_t value = poll(n, link, message, position, own);
      bool usable = !skipped;
      if (value >= due && value & kAlarm) {
        const int alarm = tag_of(value) - kAlarm;
        if (!patience.draining) blame(n, alarm % (1 << kCauseShift), alarm >> kCauseShift, true);
        usable = false, failed = true;
      } else if (value >= due) {
        if (usable && !patience.draining && differs(n.reports, value, message + 1, tag, rank)) {
          blame(n, rank, kDiffers, true);
          usable = false, failed = true;
        }
      } else if (!skipped) {
        if (!hidden && now != before) add(link.waited + rank, now - before);
        if (!patience.over(n.reports, now)) continue;
        if (patience.draining) {
          ptx::store_relaxed(n.skipped + rank, kGivenUp);
        } else if (!hidden) {
          blame(n, rank, kGivenUp, tag & kVital);
        }
        usable = false, failed |= bool(tag & kVital);
      }
      pending ^= 1u << i;
      if (!usable) link.read_table[rank] = n.zeros_line;  // It reads as a parcel with no tokens.
    }
  }
  failed = __syncthreads_or(failed);
  ptx::admit_next();  // Not sooner: the next kernel would hold SMs for as long as a peer is late.
  if (threadIdx.x == 0) {
    *link.received = message + 1;
    if (failed && !patience.draining) *n.failed_at = ptx::nanoseconds(), report_timeout(n.reports);
  }
}

}  // namespace

void attach() {
  // A second initialisation starts nothing. It gives this library's kernels NVSHMEM's state.
  nvshmemx_init_attr_t world = NVSHMEMX_INIT_ATTR_INITIALIZER;
  nvshmemx_init_attr(NVSHMEMX_INIT_WITH_UNIQUEID, &world);
  cudaFuncAttributes attributes;
  check(cudaFuncGetAttributes(&attributes, post_kernel), "loading the network kernels");
  check(cudaFuncGetAttributes(&attributes, collect_kernel), "loading the network kernels");
}

void post(const Network& n, int link, int tag, const int* counts, const int* leads, int row_bytes,
          cudaStream_t stream) {
  const int blocks = std::min(n.sms, n.nodes - 1);
  launch(post_kernel, blocks, kThreads, 0, n.chained, stream, n, link, tag, counts, leads,
         row_bytes);
}

void collect(const Network& n, int link, int tag, cudaStream_t stream) {
  const int threads = std::min((n.nodes * n.seats + 31) / 32 * 32, kThreads);
  launch(collect_kernel, 1, threads, 0, n.chained, stream, n, link, tag);
}

}  // namespace moe_comm
