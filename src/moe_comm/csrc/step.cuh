// A `Step`, as all the threads of one block take it.
#pragma once

#include "signals.cuh"

namespace moe_comm {

__device__ __forceinline__ void take_step(const Signals& s, Step step) {
  const int signal = step.signal, barrier = step.barrier, wait = step.wait;
  const Channel& out = s.channels[max(signal, 0)];
  const Channel& in = s.channels[max(wait, 0)];
  const Channel& combine = s.channels[kCombine];
  ptx::griddep_wait();
  const Marks marks(step);
  const uint64_t sent = *out.sent + 1;
  const uint64_t unanswered = sent - *out.received;
  const uint64_t received = *in.received + 1;
  const int tag = step.tag = marks.tag(step.tag, wait == kNoChannel ? sent : received);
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
      const uint64_t silent = peer == threadIdx.x ? first_silent : s.silent[peer];
      flag_for(s, out, sent, tag | marks.beside_tag(), peer, lines, silent).set();
    }
  }
  // Every flag is out before any thread waits, and the counters are read before they change.
  __syncthreads();

  bool spoilt = false;  // Whether a rank made another call, and may have written anywhere.
  if (passed) {
    if (wait != kNoChannel) in.read_table[first_peer] = first_lines + bank_line(in, received - 1);
  } else {
    const Deadline deadline(s.timeout_ns, failed_at);
    bool failed = false;
    for (int peer = threadIdx.x; peer < s.ranks; peer += blockDim.x) {
      if (barrier != kNoBarrier) await(s, step, at_barrier, peer, deadline, failed);
      if (wait != kNoChannel) {
        // A silent peer's bank may be half written. Zeros read as a message with no tokens.
        const int64_t bank = lines_to(peer) + bank_line(in, received - 1);
        in.read_table[peer] =
            await(s, step, for_message, peer, deadline, failed) ? bank : s.zeros_line;
      }
      spoilt |= s.silent[peer] == kDiffers;
    }
    spoilt = __syncthreads_or(spoilt);
    report_failure(s, failed, failed_at);
    ptx::griddep_launch_dependents();
  }
  if (wait == kDispatch || barrier == kWaitCounts) {
    const int64_t bank =
        bank_line(s.channels[kDispatch], (wait == kDispatch ? received : sent) - 1);
    for (int peer = threadIdx.x; peer < s.ranks; peer += blockDim.x) {
      const bool lost = !passed && (spoilt || s.silent[peer]);
      s.routing_table[peer] = lost ? s.zeros_line : bank + peer * step.routing_lines;
    }
  }

  if (threadIdx.x == 0) {
    if (publish) *s.published = combines_read;
    if (signal != kNoChannel) *out.sent = sent;
    if (wait != kNoChannel) {
      *in.received = received;
      if (step.new_serial) *step.new_serial = int(received);
      in.read_table[s.ranks] = bank_line(in, received - 1);
    }
    if (signal != kNoChannel && unanswered > s.window) ptx::store_relaxed(s.reports.overrun, 1);
  }
}

}  // namespace moe_comm
