// How a whole grid signals a message and waits for one.
//
// Block 0 does what the signal kernel does, and writes the outcome to one word: whether a peer was
// late, so that fewer blocks share the work, and whether one was lost. The other blocks follow it,
// and no rank waits for them.
//
// A block that finds every flag set starts on its share at once, and reads the outcome afterwards.
// Work that is done twice gives the same bytes, and a call that loses a rank raises. Only a call
// that goes on without such a rank needs its blocks to agree first.
#pragma once

#include <algorithm>

#include "decode.h"
#include "rows.cuh"
#include "signals.cuh"

namespace moe_comm {

constexpr int kMostThreads = kMostWarps * kWarp;
constexpr int kMostRanks = 256;  // A thread polls for each, and the last warp of 512 for none.
constexpr int kLineWords = kLine / sizeof(int);

// The outcome has a message's number, above these bits.
constexpr int kLate = 1;    // Only the patient blocks go on.
constexpr int kDone = 2;    // The wait is over.
constexpr int kLost = 4;    // Ranks that are `silent` have sent nothing.
constexpr int kSpoilt = 8;  // A rank made another call, and may have written anywhere in the bank.
constexpr int kGuessed = 16;  // This block has yet to read the outcome.
constexpr int kOutcomeBits = 5;

constexpr int kPatience = 10'000;  // Nanoseconds, after which a peer is late.

// A warp's pieces of items, in order.
struct Pieces {
  int item, piece, left;

  __device__ void next(int pieces) {
    --left;
    if (++piece == pieces) piece = 0, ++item;
  }
};

// Shares out pieces of items among warps. A single warp runs only a few hundred instructions in a
// microsecond, so the host makes the divisions.
struct Shares {
  int pieces;        // In an item.
  int blocks[2];     // That share the work: if every peer is on time, and if not.
  unsigned each[2];  // A warp's part then, as a fraction of 2^32.

  Shares(const Grid& grid, int pieces)
      : pieces(pieces), blocks{grid.blocks, std::min(grid.blocks, grid.patient)} {
    for (int late : {0, 1}) each[late] = ~0u / (blocks[late] * grid.threads / kWarp) + 1;
  }

  __device__ Pieces mine(unsigned items, bool late) const {
    const unsigned me = blockIdx.x * (blockDim.x / kWarp) + threadIdx.x / kWarp;
    const uint64_t from = uint64_t(me * each[late]) * items;
    const uint64_t to = min(from + uint64_t(each[late]) * items, uint64_t(items) << 32);
    const int item = from >> 32, piece = __umulhi(from, pieces);
    return {item, piece, int(((to >> 32) - item) * pieces + __umulhi(to, pieces) - piece)};
  }
};

struct Arrived {
  uint64_t outcome;

  __device__ uint64_t count() const { return outcome >> kOutcomeBits; }
  __device__ bool late() const { return outcome & kLate; }
  __device__ bool lost() const { return outcome & kLost; }

  // The blocks that share the work. One beyond them returns.
  __device__ int blocks(const Shares& shares) const {
    return outcome & kDone ? shares.blocks[late()] : 0;
  }

  __device__ bool from(const Signals& s, int rank) const {
    return !lost() || !(outcome & kSpoilt || s.silent[rank]);
  }
};

// Block 0's wait, once a peer is late or something is wrong. Returns the outcome.
__device__ inline uint64_t lead(const Signals& s, const Channel& channel, const Step& step,
                                uint64_t count, bool late) {
  uint64_t outcome = count << kOutcomeBits | (late ? kLate : 0);
  if (threadIdx.x == 0) ptx::store_relaxed(channel.outcome, outcome);
  const int peer = min(int(threadIdx.x), s.ranks - 1);
  const uint64_t failed_at = *s.failed_at;
  bool arrived = true, failed = false;
  if (threadIdx.x < s.ranks) {
    const Wait wait{channel, arrivals(s, channel, count), nullptr, count, true};
    arrived = await(s, step, wait, peer, Deadline(s.timeout_ns, failed_at), failed);
  }
  if (__syncthreads_or(!arrived)) {
    outcome |= kLost | (__syncthreads_or(s.silent[peer] == kDiffers) ? kSpoilt : 0);
    report_failure(s, failed, failed_at);
    ptx::fence_system();  // The other blocks will read `s.silent`.
  }
  return outcome | kDone;
}

// The same for another block.
__device__ inline uint64_t follow(const Signals& s, const Channel& channel, uint64_t count,
                                  bool patient) {
  __shared__ uint64_t shared;
  if (threadIdx.x < s.ranks) {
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

// Every thread of the grid makes one before `griddep_wait`, and calls `run` after it.
class Exchange {
 public:
  const Signals& s;
  const Channel& channel;
  int64_t* lines;  // `s.peer_lines`, in shared memory.

  __device__ Exchange(const Signals& s, int number) : s(s), channel(s.channels[number]) {
    __shared__ int64_t shared[kMostRanks];
    lines = shared;
    if (threadIdx.x < s.ranks) lines[threadIdx.x] = s.peer_lines[threadIdx.x];
    __syncthreads();
  }

  // If the step signals, block 0 first calls `before_signal`. If it waits,
  // the blocks that share the work call `work` with an `Arrived`. Any but block 0 may do so twice.
  template <typename BeforeSignal, typename Work>
  __device__ void run(const Step& step, const Shares& shares, BeforeSignal before_signal,
                      Work work) const {
    Arrived arrived = signal_and_wait(step, shares, before_signal);
    // Not before, or the next kernel would hold SMs for as long as a peer is late.
    ptx::griddep_launch_dependents();
    if (step.wait == kNoChannel) return;
    while (true) {
      if (blockIdx.x < arrived.blocks(shares)) work(arrived);
      if (!(arrived.outcome & kGuessed) || blockIdx.x >= shares.blocks[true]) break;
      if (!(arrived = {follow(s, channel, arrived.count(), true)}).late()) break;
    }
    // The count changes once every block has read it.
    if (threadIdx.x == kWarp && atomicInc(channel.blocks_done, gridDim.x - 1) == gridDim.x - 1) {
      *channel.received = arrived.count();
    }
  }

 private:
  // The fence takes longer than all else here, so the last warp makes it while others get ready.
  __device__ void signal(uint64_t sent, int tag, uint64_t silent) const {
    __shared__ Flag flags[kMostRanks];
    const int peer = threadIdx.x;
    if (peer < s.ranks) flags[peer] = flag_for(s, channel, sent, tag, peer, lines[peer], silent);
    __syncthreads();
    if (threadIdx.x < blockDim.x - kWarp) return;
#pragma unroll 1
    for (int to = threadIdx.x % kWarp; to < s.ranks; to += kWarp) flags[to].set();
  }

  template <typename BeforeSignal>
  __device__ Arrived signal_and_wait(Step step, const Shares& shares,
                                     BeforeSignal before_signal) const {
    const bool leads = blockIdx.x == 0, signals = leads && step.signal != kNoChannel;
    const int peer = threadIdx.x;
    const bool polls = peer < s.ranks, last_warp = threadIdx.x >= blockDim.x - kWarp;
    __shared__ uint64_t number;
    uint64_t sent = 0, count = 0, silent = 0, combines_read = 0, published = 0;
    unsigned serial = 0;
    if (polls) {
      sent = *channel.sent + 1, count = *channel.received + 1, silent = s.silent[peer];
      combines_read = *s.channels[kCombine].received, published = *s.published;
      serial = serial_of(step);
    }
    if (signals) {
      before_signal();
      // Earlier kernels' writes, and this block's, come before the flags.
      if (last_warp) ptx::fence_system();
    }
    step.tag = along_plan(step.tag, serial);
    if (signals) signal(sent, step.tag, silent);

    const bool guesses = !leads && step.tag & kFatalOnTimeout;
    bool passed = true, late = false;
    if (polls) {
      if (peer == 0) number = count;
      if (leads && combines_read != published) {
        ptx::store_relaxed(moved(s.released + s.rank, lines[peer]), stamp(combines_read));
      }
      // Every block reads the flags, since that is what orders its loads after the peers' writes.
      const uint64_t* flag = arrivals(s, channel, count) + peer;
      const bool decides = leads || guesses;
      const uint64_t* other = decides ? channel.dropped + peer : channel.outcome;
      const uint64_t due = stamp(count) | step.tag, on_time = count << kOutcomeBits | kDone;
      const unsigned start = ptx::nanoseconds();
      unsigned elapsed = 0;
      while (step.wait != kNoChannel) {
        const uint64_t word = ptx::load_relaxed(other), value = ptx::load_acquire(flag);
        passed = value == due && (decides ? word < count && !silent : word == on_time);
        if (passed || silent || (late = (elapsed = ptx::nanoseconds() - start) > kPatience)) break;
      }
      if (leads && elapsed) ptx::add_relaxed(channel.waited + peer, elapsed);
    }
    passed = __syncthreads_and(passed);
    count = number;
    uint64_t outcome = count << kOutcomeBits | kDone | (guesses ? kGuessed : 0);
    if (!passed) {
      outcome = leads ? lead(s, channel, step, count, __syncthreads_or(late))
                      : follow(s, channel, count, blockIdx.x < shares.blocks[true]);
    }
    if (leads && peer == 0) {
      if (step.wait != kNoChannel) ptx::store_relaxed(channel.outcome, outcome);
      if (step.wait != kNoChannel && step.new_serial) *step.new_serial = int(count);
      if (signals) *channel.sent = sent;
      if (signals && sent + 1 - count > s.window) ptx::store_relaxed(s.reports.overrun, 1);
      *s.published = combines_read;
    }
    return {outcome};
  }
};

}  // namespace moe_comm
