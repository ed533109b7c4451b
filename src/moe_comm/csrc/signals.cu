#include <algorithm>

#include "flags.cuh"
#include "launch.cuh"
#include "signals.h"

namespace moe_comm {
namespace {

__device__ int64_t bank_line(const Channel& channel, uint64_t message) {
  return channel.first_line + int64_t(message % channel.banks) * channel.bank_lines;
}

// Waits until `peer`'s flag reaches `epoch`. A peer that misses the deadline is reported, and is
// not waited for again: whatever is still queued then drains at once.
__device__ bool await(const Signals& s, const uint64_t* flags, int peer, uint64_t epoch,
                      uint64_t* waited, uint64_t start) {
  if (ptx::load_acquire(flags + peer) >= epoch) return true;
  if (s.silent[peer]) return false;
  bool arrived;
  uint64_t elapsed;
  do {
    elapsed = ptx::nanoseconds() - start;
    arrived = ptx::load_acquire(flags + peer) >= epoch;
  } while (!arrived && int64_t(elapsed) < int64_t(s.timeout_ns));
  waited[peer] += elapsed;
  if (!arrived) {
    s.silent[peer] = 1;
    ptx::store_relaxed(s.reports.silent + peer, 1);
  }
  return arrived;
}

__global__ void __launch_bounds__(1024)
    step_kernel(const __grid_constant__ Signals s, int signal, int gate, int wait) {
  const Channel& out = s.channels[max(signal, 0)];
  const Channel& in = s.channels[max(wait, 0)];
  const Channel& combine = s.channels[kCombine];
  ptx::await_earlier();
  const uint64_t sent = *out.sent + 1;
  const uint64_t unanswered = sent - *out.received;
  const uint64_t received = *in.received + 1;
  const uint64_t combines_sent = *combine.sent + (signal == kCombine);
  // A combine's rows are read by the kernel that follows its wait, which is over by now.
  const uint64_t combines_read = *combine.received;
  const bool publish = combines_read != *s.published;
  const int first_peer = min(int(threadIdx.x), s.ranks - 1);
  const int64_t first_lines = s.peer_lines[first_peer];
  const auto lines_to = [&](int peer) {
    return peer == threadIdx.x ? first_lines : s.peer_lines[peer];
  };

  const uint64_t* gate_flags = gate == kRouted ? s.routed : s.released;
  uint64_t* gate_waited = gate == kRouted ? out.waited : combine.waited;
  uint64_t gate_epoch = gate == kRouted ? sent : combines_read;
  if (gate == kBankFree) {
    gate_epoch = combines_sent < combine.banks ? 0 : combines_sent + 1 - combine.banks;
  }
  // The next kernel is loaded at once only if no peer is late: it would hold SMs until then.
  const uint64_t gate_now = ptx::load_relaxed(gate_flags + first_peer);
  const uint64_t arrived_now = ptx::load_relaxed(in.arrived + first_peer);
  const bool ready = (gate == kNoGate || gate_now >= gate_epoch) &&
                     (wait == kNoChannel || arrived_now >= received);
  if (__syncthreads_and(ready) && s.ranks <= blockDim.x) ptx::admit_next();

  if (signal != kNoChannel || publish || gate == kRouted) {
    // Earlier kernels' writes, here and in peers' heaps, must be visible before the flags are.
    ptx::fence_system();
    for (int peer = threadIdx.x; peer < s.ranks; peer += blockDim.x) {
      const int64_t lines = lines_to(peer);
      if (publish) ptx::store_relaxed(moved(s.released + s.rank, lines), combines_read);
      if (gate == kRouted) ptx::store_relaxed(moved(s.routed + s.rank, lines), sent);
      if (signal != kNoChannel) {
        ptx::store_relaxed(moved(out.arrived + s.rank, lines), sent);
        out.write_table[peer] = lines + bank_line(out, sent);
      }
    }
  }
  // Every flag is out before any thread waits, and the counters are read before they change.
  __syncthreads();

  const uint64_t start = ptx::nanoseconds();
  bool failed = false;
  for (int peer = threadIdx.x; peer < s.ranks; peer += blockDim.x) {
    if (gate != kNoGate) failed |= !await(s, gate_flags, peer, gate_epoch, gate_waited, start);
    if (wait != kNoChannel) {
      // A silent peer's bank may be half written. Zeros read as a message with no tokens.
      const bool arrived = await(s, in.arrived, peer, received, in.waited, start);
      in.read_table[peer] = arrived ? lines_to(peer) + bank_line(in, received - 1) : s.zeros_line;
      failed |= !arrived;
    }
  }
  failed = __syncthreads_or(failed);
  ptx::admit_next();

  if (threadIdx.x == 0) {
    if (publish) *s.published = combines_read;
    if (signal != kNoChannel) *out.sent = sent;
    if (wait != kNoChannel) *in.received = received;
    if (signal != kNoChannel && unanswered > s.window) ptx::store_relaxed(s.reports.overrun, 1);
    if (failed) report_timeout(s.reports);
  }
}

}  // namespace

void prepare_signals() {
  cudaFuncAttributes attributes;
  check(cudaFuncGetAttributes(&attributes, step_kernel), "loading the signal kernel");
}

void step(const Signals& signals, int signal, int gate, int wait, cudaStream_t stream) {
  const int threads = std::min((signals.ranks + 31) / 32 * 32, 1024);
  launch(step_kernel, 1, threads, 0, signals.chained, stream, signals, signal, gate, wait);
}

}  // namespace moe_comm
