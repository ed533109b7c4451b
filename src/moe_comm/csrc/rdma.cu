#include <algorithm>
#include <network.cuh>

#include "flags.cuh"
#include "launch.cuh"
#include "rdma.h"
#include "rewrite.cuh"

namespace moe_comm {
namespace {

constexpr int kThreads = 256;

// A rank that has met a fatal fault sends this and its cause in place of a tag. So a rank which
// cannot see the failed one still names it, and takes no partial sum for a whole one.
constexpr int kAlarm = 1 << 23;
constexpr int kCauseShift = 16;  // Below it is the rank.

__device__ uint64_t flag_value(const Network& n, uint64_t message, int tag) {
  const uint64_t failed_rank = *n.failed_rank;
  return stamp(message + 1) | (failed_rank ? failed_rank : tag);
}

__device__ int64_t bank_line(const RdmaChannel& channel, uint64_t message) {
  return int64_t(message % channel.banks) * channel.bank_lines;
}

// Puts may overtake each other, so each bank has flags of its own.
__device__ uint64_t* flag_of(const Network& n, const RdmaChannel& channel, uint64_t message,
                             int distance) {
  return moved(channel.arrived, int64_t(message % channel.banks) * n.nodes + distance);
}

__device__ void point(const Network& n, const RdmaChannel& channel, const int64_t* first,
                      int64_t* table, uint64_t message) {
  for (int i = threadIdx.x; i <= n.nodes * n.node_size; i += blockDim.x) {
    table[i] = first[i] + bank_line(channel, message);
  }
}

__device__ char* first_slot(const Network& n, const RdmaChannel& channel, uint64_t message) {
  const int64_t line = channel.first_written[n.nodes * n.node_size] + bank_line(channel, message);
  return n.heap + line * kLine;
}

// The last block to get here may move on to the next message, since all have read this one's
// number.
__device__ bool is_last_block(const Network& n) {
  __syncthreads();
  auto* done = reinterpret_cast<unsigned*>(n.blocks_done);
  return __syncthreads_or(threadIdx.x == 0 && atomicInc(done, gridDim.x - 1) == gridDim.x - 1);
}

// Returns whether this block was the last to have made its puts.
__device__ bool put_signal(const Network& n, const RdmaStep& step) {
  const RdmaChannel& channel = n.channels[step.channel];
  const uint64_t message = *channel.sent;
  const Marks marks(step);
  const uint64_t value = flag_value(n, message, marks.tag(step.tag, message) | marks.beside_tag());
  char* origin = first_slot(n, channel, message);
  for (int distance = 1 + blockIdx.x; distance < n.nodes; distance += gridDim.x) {
    const int pe = n.pes[distance], back = n.nodes - distance;
    if (n.skipped[n.ranks[distance * n.node_size + n.local_rank]]) continue;
    const int64_t header = step.header_bytes ? step.header_bytes[distance] : 0,
                  rows = int64_t(step.counts[distance]) * step.row_bytes;
    const auto slot = [&](int number) {
      return origin + number * channel.slot_lines * kLine - header;
    };
    network::put(slot(n.nodes - 1 + back), slot(distance), header + rows,
                 flag_of(n, channel, message, back), value, pe);
    if (threadIdx.x == 0) {
      ptx::add_relaxed(n.puts + distance, 1);
      ptx::add_relaxed(n.puts + n.nodes + distance, rows);
      ptx::add_relaxed(n.puts + 2 * n.nodes + distance, header);
    }
  }

  if (!is_last_block(n)) return false;
  point(n, channel, channel.first_written, channel.write_table, message + 1);
  if (threadIdx.x == 0) {
    *channel.sent = message + 1;
    if (message + 1 - *channel.received > n.window) ptx::store_relaxed(n.reports.overrun, 1);
  }
  return true;
}

__device__ void blame(const Network& n, int rank, int cause, bool fatal) {
  ptx::store_relaxed(n.skipped + rank, cause);
  ptx::store_relaxed(n.reports.silent + rank, cause);
  if (fatal) ptx::store_relaxed(n.failed_rank, kAlarm | cause << kCauseShift | rank);
}

// The flag of the message from `position`, or `own`. A relay that finds it set passes it on.
__device__ uint64_t poll(const Network& n, const RdmaChannel& channel, uint64_t message,
                         int position, uint64_t own, bool rewrites) {
  if (position % n.node_size != n.local_rank) return ptx::load_acquire(channel.passed + position);
  uint64_t value = own;
  if (const int distance = position / n.node_size) {
    uint64_t* flag = flag_of(n, channel, message, distance);
    const Rewrite rewrite{n, message};
    if (!(rewrites && rewrite.is_set(distance, 0))) {
      if (!network::reached(flag, stamp(message + 1))) return 0;
      if (rewrites) rewrite.set(distance);
    }
    if (rewrites && !rewrite.is_done(distance)) return 0;
    value = ptx::load_relaxed(flag);
  }
  if (channel.passed) {
    // What arrived, and what earlier kernels wrote, must be visible before the flags are.
    ptx::fence_system();
    for (int peer = 0; peer < n.node_size; ++peer) {
      ptx::store_relaxed(moved(channel.passed + position, n.peer_lines[peer]), value);
    }
  }
  return value;
}

// Each thread polls its flags in turn, so a late rank never delays the passing on of another's.
__device__ void wait_signal(const Network& n, const RdmaStep& step) {
  const RdmaChannel& channel = n.channels[step.channel];
  const Marks marks(step);
  const uint64_t message = *channel.received, due = stamp(message + 1);
  const int tag = marks.tag(step.tag, message);
  const uint64_t own = flag_value(n, message, tag | marks.beside_tag());
  point(n, channel, channel.first_read, channel.read_table, message);
  if (!channel.arrived) point(n, channel, channel.first_written, channel.write_table, message + 1);
  __syncthreads();

  uint32_t pending = 0;  // Bit i stands for position threadIdx.x + i * blockDim.x.
  for (int i = 0, position = threadIdx.x; position < n.nodes * n.node_size;
       position += blockDim.x) {
    const bool sends = (position < n.node_size || channel.arrived) &&
                       (position % n.node_size == n.local_rank || channel.passed);
    pending |= uint32_t(sends) << i++;
  }
  bool failed = false;
  const Deadline deadline(channel.timeout_ns, *n.failed_at);
  for (int64_t before = 0, now = 0; pending; before = now, now = deadline.elapsed()) {
    for (uint32_t left = pending; left; left &= left - 1) {
      const int i = __ffs(left) - 1, position = threadIdx.x + i * blockDim.x;
      const int rank = n.ranks[position], local_rank = position % n.node_size;
      // A rank is hidden while its relay is late, and cannot be blamed.
      const bool hidden = position >= n.node_size && local_rank != n.local_rank &&
                          ptx::load_relaxed(channel.passed + local_rank) < due;
      const bool skipped = ptx::load_relaxed(n.skipped + (hidden ? n.ranks[local_rank] : rank));
      const uint64_t value = poll(n, channel, message, position, own, step.head_words);
      bool usable = !skipped;
      if (value >= due && value & kAlarm) {
        const int alarm = tag_of(value) - kAlarm;
        if (!deadline.draining) blame(n, alarm % (1 << kCauseShift), alarm >> kCauseShift, true);
        usable = false, failed = true;
      } else if (value >= due) {
        if (usable && !deadline.draining && differs(n.reports, value, message + 1, tag, rank)) {
          blame(n, rank, kDiffers, true);
          usable = false, failed = true;
        }
        // A relay's sums lack what its node's ranks have left out, so it passes their mark on.
        if (usable && overflowed(n.reports, value, position == n.local_rank) && step.serial) {
          step.serial[1] = 1;
        }
      } else if (!skipped) {
        if (!hidden && now != before) ptx::add_relaxed(channel.waited + rank, now - before);
        if (!deadline.over(n.reports, now)) continue;
        if (deadline.draining) {
          ptx::store_relaxed(n.skipped + rank, kMasked);
        } else if (!hidden) {
          blame(n, rank, kMasked, tag & kFatalOnTimeout);
        }
        usable = false, failed |= bool(tag & kFatalOnTimeout);
      }
      pending ^= 1u << i;
      if (!usable) channel.read_table[rank] = n.zeros_line;  // That reads as an empty message.
    }
  }
  failed = __syncthreads_or(failed);
  // Not sooner, or the next kernel would hold SMs for as long as a peer is late.
  ptx::griddep_launch_dependents();
  if (threadIdx.x == 0) {
    if (!step.head_words) *channel.received = message + 1;
    if (step.new_serial) *step.new_serial = int(message + 1);
    if (failed && !deadline.draining) *n.failed_at = ptx::nanoseconds(), report_timeout(n.reports);
  }
}

__global__ void put_signal_kernel(const __grid_constant__ Network n, const RdmaStep step) {
  ptx::griddep_wait();
  if (!step.wait) ptx::griddep_launch_dependents();
  if (put_signal(n, step) && step.wait) wait_signal(n, step);
}

__global__ void wait_signal_kernel(const __grid_constant__ Network n, const RdmaStep step) {
  ptx::griddep_wait();
  wait_signal(n, step);
}

__global__ void wait_and_rewrite_kernel(const __grid_constant__ Network n, const RdmaStep step) {
  ptx::griddep_wait();
  const RdmaChannel& channel = n.channels[step.channel];
  const Rewrite rewrite{n, *channel.received};
  if (blockIdx.x == 0) {
    wait_signal(n, step);
    if (threadIdx.x == 0) rewrite.set(0);
  } else {
    rewrite.run(step, first_slot(n, channel, rewrite.message), channel.slot_lines * kLine);
  }
  if (is_last_block(n) && threadIdx.x == 0) *channel.received = rewrite.message + 1;
}

}  // namespace

bool puts_from_gpu() {
  nvshmemi_device_host_state_t state;
  check(cudaMemcpyFromSymbol(&state, nvshmemi_device_state_d, sizeof state),
        "reading NVSHMEM's state");
#if NVSHMEM_VENDOR_MAJOR_VERSION * 100 + NVSHMEM_VENDOR_MINOR_VERSION >= 307
  return state.selected_device_transport != NVSHMEMI_DEVICE_TRANSPORT_TYPE_PROXY;
#else
  return state.ibgda_is_initialized;
#endif
}

void attach() {
  // A second initialisation starts nothing. It gives this library's kernels NVSHMEM's state.
  nvshmemx_init_attr_t world = NVSHMEMX_INIT_ATTR_INITIALIZER;
  nvshmemx_init_attr(NVSHMEMX_INIT_WITH_UNIQUEID, &world);
  load(put_signal_kernel), load(wait_signal_kernel), load(wait_and_rewrite_kernel);
}

void Network::run(const RdmaStep& step, cudaStream_t stream) const {
  if (step.put) {
    return launch(put_signal_kernel, std::min(sms, nodes - 1), kThreads, 0, use_pdl, stream, *this,
                  step);
  }
  if (step.head_words) {
    return launch(wait_and_rewrite_kernel, 1 + rewriters, kThreads, 0, use_pdl, stream, *this,
                  step);
  }
  const int threads = std::min((nodes * node_size + 31) / 32 * 32, kThreads);
  launch(wait_signal_kernel, 1, threads, 0, use_pdl, stream, *this, step);
}

}  // namespace moe_comm
