// How a whole grid signals a message and waits for one.
//
// Block 0 does what the signal kernel does, and writes the outcome to one word, which the other
// blocks poll. So all blocks agree on which ranks arrived, and none is waited for by another rank.
#pragma once

#include "decode.h"
#include "rows.cuh"
#include "signals.cuh"

namespace moe_comm {

// Two blocks fit on an SM, so that PDL can load the next kernel beside this one.
constexpr int kThreads = 512;
constexpr int kWarps = kThreads / kWarp;
constexpr int kLineWords = kLine / sizeof(int);

// The outcome has a message's number, above these bits.
constexpr int kLate = 1;    // Only the patient blocks go on.
constexpr int kDone = 2;    // The wait is over.
constexpr int kLost = 4;    // Ranks that are `silent` have sent nothing.
constexpr int kSpoilt = 8;  // A rank made another call, and may have written anywhere in the bank.
constexpr int kOutcomeBits = 4;

constexpr int64_t kPatience = 10'000;  // Nanoseconds, after which a peer is late.

struct Arrived {
  uint64_t outcome;
  int blocks;  // That share the work. A block beyond them returns.

  __device__ uint64_t count() const { return outcome >> kOutcomeBits; }

  __device__ bool from(const Signals& s, int rank) const {
    return !(outcome & kLost) || !(outcome & kSpoilt || s.silent[rank]);
  }
};

template <typename BeforeSignal>
__device__ uint64_t lead(const Signals& s, const Channel& channel, Step step,
                         BeforeSignal before_signal) {
  const int peer = min(int(threadIdx.x), s.ranks - 1);
  const bool polls = threadIdx.x < s.ranks, signals = step.signal != kNoChannel;
  const uint64_t sent = *channel.sent + 1, count = *channel.received + 1;
  const uint64_t combines_read = *s.channels[kCombine].received, published = *s.published;
  const uint64_t failed_at = *s.failed_at, silent = s.silent[peer];
  const int64_t lines = s.peer_lines[peer];
  step.tag = along_plan(step.tag, step.serial);
  if (signals) before_signal(bank_line(channel, sent - 1));
  if (polls) {
    // Earlier kernels' writes and this block's must be visible before the flag is.
    if (signals) ptx::fence_system(), signal_peer(s, channel, sent, step.tag, peer, lines, silent);
    if (combines_read != published) {
      ptx::store_relaxed(moved(s.released + s.rank, lines), stamp(combines_read));
    }
  }
  __syncwarp();  // Every flag is out before a thread of its warp waits.

  uint64_t outcome = count << kOutcomeBits;
  bool arrived = true, late = false, failed = false;
  if (polls && step.wait != kNoChannel) {
    const Wait wait{channel, arrivals(s, channel, count), nullptr, count, true};
    const Deadline deadline(s.timeout_ns, failed_at);
    arrived = await(s, step, wait, peer, silent, deadline, failed, [&](int64_t elapsed) {
      if (!late && (late = elapsed > kPatience))
        ptx::store_relaxed(channel.outcome, outcome | kLate);
    });
  }
  if (__syncthreads_or(late || !arrived)) {
    if (__syncthreads_or(late)) outcome |= kLate;
    if (__syncthreads_or(!arrived)) outcome |= kLost;
    if (__syncthreads_or(s.silent[peer] == kDiffers)) outcome |= kSpoilt;
    report_failure(s, failed, failed_at);
    if (outcome & kLost) ptx::fence_system();  // The other blocks will read `s.silent`.
  }
  if (threadIdx.x == 0) {
    if (step.wait != kNoChannel) ptx::store_relaxed(channel.outcome, outcome | kDone);
    if (step.wait != kNoChannel && step.new_serial) *step.new_serial = int(count);
    if (signals) *channel.sent = sent;
    if (signals && sent + 1 - count > s.window) ptx::store_relaxed(s.reports.overrun, 1);
    *s.published = combines_read;
  }
  return outcome | kDone;
}

// A block reads the flags itself too, since that is what orders its loads after the peers' writes.
__device__ inline uint64_t follow(const Signals& s, const Channel& channel, bool patient) {
  __shared__ uint64_t shared;
  if (threadIdx.x < s.ranks) {
    const uint64_t count = *channel.received + 1;
    const uint64_t* flag = arrivals(s, channel, count) + threadIdx.x;
    const Deadline deadline(s.timeout_ns + Deadline::kDrain, 0);
    uint64_t outcome;
    while (true) {
      outcome = ptx::load_relaxed(channel.outcome);
      const bool there = ptx::load_acquire(flag) >= stamp(count);
      if (outcome >> kOutcomeBits == count) {
        if ((outcome & kLate && !patient) || (outcome & kDone && (there || outcome & kLost))) break;
      }
      if (deadline.elapsed() > deadline.limit) {  // Block 0 has not been able to run.
        report_timeout(s.reports), outcome = count << kOutcomeBits;
        break;
      }
    }
    if (outcome & kLost) ptx::fence_system();
    if (threadIdx.x == 0) shared = outcome;
  }
  __syncthreads();
  return shared;
}

// Every thread of the grid calls it once. If the step signals, block 0 first calls `before_signal`
// with the message's bank, in lines. There are at most kThreads ranks.
template <typename BeforeSignal>
__device__ Arrived signal_and_wait(const Signals& s, const Channel& channel, const Step& step,
                                   const Grid& grid, BeforeSignal before_signal) {
  const uint64_t outcome = blockIdx.x == 0 ? lead(s, channel, step, before_signal)
                                           : follow(s, channel, blockIdx.x < grid.patient);
  // Not before, or the next kernel would hold SMs for as long as a peer is late.
  ptx::griddep_launch_dependents();
  if (step.wait == kNoChannel) return {outcome, 0};
  // The count changes once every block has read it. The last warp is the least likely to have work.
  if (threadIdx.x == kThreads - 1 &&
      atomicInc(channel.blocks_done, gridDim.x - 1) == gridDim.x - 1) {
    *channel.received = outcome >> kOutcomeBits;
  }
  const int blocks = outcome & kLate ? min(grid.patient, grid.blocks) : grid.blocks;
  return {outcome, outcome & kDone ? blocks : 0};
}

}  // namespace moe_comm
