#include <algorithm>

#include "flags.cuh"
#include "launch.cuh"
#include "signals.h"

namespace moe_comm {
namespace {

constexpr uint64_t kLeft = uint64_t{1} << 62;  // In place of a count of dropped messages.

__device__ int64_t bank_line(const Channel& channel, uint64_t message) {
  return channel.first_line + int64_t(message & (channel.banks - 1)) * channel.bank_lines;
}

// The flags that tell of a channel's message number `count`, counted from one.
__device__ uint64_t* arrivals(const Signals& s, const Channel& channel, uint64_t count) {
  return channel.arrived + count % kFlagBanks * s.ranks;
}

// A peer passes when either of its two flags reaches `count`.
struct Wait {
  const Channel& channel;
  const uint64_t* flags;
  const uint64_t* or_flags;
  uint64_t count;
  bool message;  // Whether this is the channel's message, and not a barrier before a write.
};

// Waits for one peer, and returns whether it passed. One that is lost is not waited for again.
__device__ bool await(const Signals& s, const Step& step, const Wait& wait, int peer,
                      const Deadline& deadline, bool& failed) {
  const bool silent = s.silent[peer];
  uint64_t flag;
  int64_t elapsed = 0;
  bool dropped, left;
  while (true) {
    const uint64_t word = ptx::load_relaxed(wait.channel.dropped + peer);
    left = word == kLeft, dropped = wait.message && !left && word >= wait.count;
    if (left) ptx::fence_system();  // The flags that it set before it left still count.
    flag = ptx::load_acquire(wait.flags + peer);
    if (flag < stamp(wait.count) && wait.or_flags) flag = ptx::load_acquire(wait.or_flags + peer);
    if (flag >= stamp(wait.count) || silent || dropped || left) break;
    if (deadline.over(s.reports, elapsed = deadline.elapsed())) break;
  }
  if (silent) return false;
  if (elapsed) wait.channel.waited[peer] += elapsed;
  if (wait.message && differs(s.reports, flag, wait.count, step.tag, peer)) {
    s.silent[peer] = kDiffers;  // It is still sent flags, so that it sees the difference too.
    failed = true;
    return false;
  }
  if (flag >= stamp(wait.count) && !dropped) return true;
  const bool fatal = step.tag & kFatalOnTimeout;
  failed |= fatal;
  s.silent[peer] = kMasked;
  // If the peer gave up first, it is this rank that was late.
  const int failed_rank = dropped && fatal ? s.rank : peer;
  if (!deadline.draining) ptx::store_relaxed(s.reports.silent + failed_rank, kMasked);
  // A peer that wakes up must not read banks that this rank goes on to use again.
  for (int number = 0; number < 2; ++number) {
    const Channel& channel = s.channels[number];
    ptx::store_relaxed(moved(channel.dropped + s.rank, s.peer_lines[peer]),
                       *channel.sent + (step.signal == number));
  }
  return false;
}

__global__ void __launch_bounds__(1024)
    step_kernel(const __grid_constant__ Signals s, const Step step) {
  const auto [signal, barrier, wait, tag] = step;
  const Channel& out = s.channels[max(signal, 0)];
  const Channel& in = s.channels[max(wait, 0)];
  const Channel& combine = s.channels[kCombine];
  ptx::griddep_wait();
  const uint64_t sent = *out.sent + 1;
  const uint64_t unanswered = sent - *out.received;
  const uint64_t received = *in.received + 1;
  const uint64_t combines_sent = *combine.sent + (signal == kCombine);
  // A combine's rows are read by the kernel that follows its wait, which is over by now.
  const uint64_t combines_read = *combine.received;
  const bool publish = combines_read != *s.published;
  const uint64_t failed_at = *s.failed_at;
  const int first_peer = min(int(threadIdx.x), s.ranks - 1);
  const int64_t first_lines = s.peer_lines[first_peer];
  const uint64_t first_silent = s.silent[first_peer];
  const uint64_t first_dropped = ptx::load_relaxed(in.dropped + first_peer);
  const auto lines_to = [&](int peer) {
    return peer == threadIdx.x ? first_lines : s.peer_lines[peer];
  };

  const uint64_t bank_free = combines_sent < combine.banks ? 0 : combines_sent + 1 - combine.banks;
  // A peer that has sent a whole dispatch has routed it too.
  const Wait at_barrier = barrier == kWaitCounts
                              ? Wait{out, s.routed, arrivals(s, out, sent), sent, true}
                              : Wait{combine, s.released, nullptr,
                                     barrier == kWaitBankFree ? bank_free : combines_read, false};
  const Wait for_message{in, arrivals(s, in, received), nullptr, received, true};
  // Often every peer has passed already, and one look is enough. Only then may PDL start the next
  // kernel at once, since it would hold SMs for as long as a peer is late.
  bool passed = s.ranks <= blockDim.x && barrier != kWaitCounts;
  if (barrier != kNoBarrier) {
    passed &= ptx::load_acquire(at_barrier.flags + first_peer) >= stamp(at_barrier.count);
  }
  if (wait != kNoChannel) {
    const uint64_t flag = ptx::load_acquire(for_message.flags + first_peer);
    passed &= flag == (stamp(received) | tag) && first_dropped < received && !first_silent;
  }
  passed = __syncthreads_and(passed);
  if (passed) ptx::griddep_launch_dependents();

  if (signal != kNoChannel || publish || barrier == kWaitCounts) {
    // Earlier kernels' writes, here and in peers' heaps, must be visible before the flags are.
    // Their reads have returned, so publishing those needs no fence.
    if (signal != kNoChannel || barrier == kWaitCounts) ptx::fence_system();
    for (int peer = threadIdx.x; peer < s.ranks; peer += blockDim.x) {
      const int64_t lines = lines_to(peer);
      if (publish) ptx::store_relaxed(moved(s.released + s.rank, lines), stamp(combines_read));
      if (barrier == kWaitCounts)
        ptx::store_relaxed(moved(s.routed + s.rank, lines), stamp(sent) | tag);
      if (signal == kNoChannel) continue;
      if ((peer == threadIdx.x ? first_silent : s.silent[peer]) == kMasked) {
        ptx::store_relaxed(moved(out.dropped + s.rank, lines), sent);
      } else {
        ptx::store_relaxed(moved(arrivals(s, out, sent) + s.rank, lines), stamp(sent) | tag);
      }
      out.write_table[peer] = lines + bank_line(out, sent);
    }
  }
  // Every flag is out before any thread waits, and the counters are read before they change.
  __syncthreads();

  if (passed) {
    if (wait != kNoChannel) in.read_table[first_peer] = first_lines + bank_line(in, received - 1);
  } else {
    const Deadline deadline(s.timeout_ns, failed_at);
    bool failed = false;
    for (int peer = threadIdx.x; peer < s.ranks; peer += blockDim.x) {
      if (barrier != kNoBarrier) await(s, step, at_barrier, peer, deadline, failed);
      if (wait == kNoChannel) continue;
      // A silent peer's bank may be half written. Zeros read as a message with no tokens.
      const bool arrived = await(s, step, for_message, peer, deadline, failed);
      in.read_table[peer] = arrived ? lines_to(peer) + bank_line(in, received - 1) : s.zeros_line;
    }
    if (__syncthreads_or(failed) && !failed_at && threadIdx.x == 0) {
      *s.failed_at = ptx::nanoseconds(), report_timeout(s.reports);
    }
    ptx::griddep_launch_dependents();
  }

  if (threadIdx.x == 0) {
    if (publish) *s.published = combines_read;
    if (signal != kNoChannel) *out.sent = sent;
    if (wait != kNoChannel) {
      *in.received = received;
      in.read_table[s.ranks] = bank_line(in, received - 1);
    }
    if (signal != kNoChannel && unanswered > s.window) ptx::store_relaxed(s.reports.overrun, 1);
  }
}

__global__ void leave_kernel(const __grid_constant__ Signals s) {
  ptx::fence_system();
  for (int peer = threadIdx.x; peer < s.ranks; peer += blockDim.x) {
    for (const Channel& channel : s.channels) {
      ptx::store_relaxed(moved(channel.dropped + s.rank, s.peer_lines[peer]), kLeft);
    }
  }
}

}  // namespace

void prepare_signals() {
  cudaFuncAttributes attributes;
  check(cudaFuncGetAttributes(&attributes, step_kernel), "loading the signal kernels");
  check(cudaFuncGetAttributes(&attributes, leave_kernel), "loading the signal kernels");
}

void Signals::run(const Step& step, cudaStream_t stream) const {
  const int threads = std::min((ranks + 31) / 32 * 32, 1024);
  if (step.barrier == kLeave) return launch(leave_kernel, 1, threads, 0, false, stream, *this);
  launch(step_kernel, 1, threads, 0, use_pdl, stream, *this, step);
}

}  // namespace moe_comm
