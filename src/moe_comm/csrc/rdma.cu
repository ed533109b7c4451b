#include <algorithm>
#include <network.cuh>

#include "flags.cuh"
#include "launch.cuh"
#include "rdma.h"

namespace moe_comm {
namespace {

constexpr int kThreads = 256;

// A flag's value counts messages in its high bits. The low ones hold the sender's `culprit`, so
// that a rank which cannot see the silent one still names it, and takes no partial sum for whole.
constexpr int kCulpritBits = 16;

__device__ uint64_t stamp(uint64_t message) { return (message + 1) << kCulpritBits; }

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

__global__ void post_kernel(const __grid_constant__ Network n, int which, const int* counts,
                            const int* leads, int row_bytes) {
  const Link& link = n.links[which];
  ptx::await_earlier();
  ptx::admit_next();
  const uint64_t message = *link.sent, value = stamp(message) | *n.culprit;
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

__device__ void blame(const Network& n, int rank) {
  ptx::store_relaxed(n.skipped + rank, 1);
  ptx::store_relaxed(n.culprit, rank + 1);
  ptx::store_relaxed(n.reports.silent + rank, 1);
}

// The flag of the message from `position`. A relay that finds it set passes it on.
__device__ uint64_t poll(const Network& n, const Link& link, uint64_t message, int position) {
  if (position % n.seats != n.seat) return ptx::load_acquire(link.passed + position);
  uint64_t value = stamp(message) | ptx::load_relaxed(n.culprit);
  if (const int distance = position / n.seats) {
    uint64_t* flag = flag_of(n, link, message, distance);
    if (!network::reached(flag, stamp(message))) return 0;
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
__global__ void collect_kernel(const __grid_constant__ Network n, int which) {
  const Link& link = n.links[which];
  ptx::await_earlier();
  const uint64_t message = *link.received;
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
  const uint64_t start = ptx::nanoseconds();
  for (uint64_t before = start, now = start; pending; before = now, now = ptx::nanoseconds()) {
    for (uint32_t left = pending; left; left &= left - 1) {
      const int i = __ffs(left) - 1, position = threadIdx.x + i * blockDim.x;
      const int rank = n.ranks[position], seat = position % n.seats;
      const uint64_t value = poll(n, link, message, position);
      if (value >= stamp(message)) {
        pending ^= 1u << i;
        if (const int culprit = value % (1 << kCulpritBits)) blame(n, culprit - 1), failed = true;
        continue;
      }
      // While its relay is late, nothing can be said of a rank.
      const bool hidden = position >= n.seats && seat != n.seat &&
                          ptx::load_relaxed(link.passed + seat) < stamp(message);
      if (!hidden && now != before) add(link.waited + rank, now - before);
      const bool late = int64_t(now - start) >= link.timeout_ns;
      if (late || ptx::load_relaxed(n.skipped + (hidden ? n.ranks[seat] : rank))) {
        pending ^= 1u << i;
        link.read_table[rank] = n.zeros_line;  // It reads as a parcel with no tokens.
        if (late && !hidden) blame(n, rank);
        failed = true;
      }
    }
  }
  failed = __syncthreads_or(failed);
  ptx::admit_next();  // Not sooner: the next kernel would hold SMs for as long as a peer is late.
  if (threadIdx.x == 0) {
    *link.received = message + 1;
    if (failed) report_timeout(n.reports);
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

void post(const Network& n, int link, const int* counts, const int* leads, int row_bytes,
          cudaStream_t stream) {
  const int blocks = std::min(n.sms, n.nodes - 1);
  launch(post_kernel, blocks, kThreads, 0, n.chained, stream, n, link, counts, leads, row_bytes);
}

void collect(const Network& n, int link, cudaStream_t stream) {
  const int threads = std::min((n.nodes * n.seats + 31) / 32 * 32, kThreads);
  launch(collect_kernel, 1, threads, 0, n.chained, stream, n, link);
}

}  // namespace moe_comm
