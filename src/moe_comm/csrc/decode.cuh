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
constexpr int kOutcomeBits = 4;

// The blocks that share the work.
__host__ __device__ inline int working(const Grid& grid, bool late) {
  return late ? grid.patient : grid.blocks;
}

struct Arrived {
  unsigned outcome;  // Its low bits.

  __device__ bool late() const { return outcome & kLate; }
  __device__ bool lost() const { return outcome & kLost; }

  __device__ bool works(const Grid& grid) const {
    return outcome & kDone && blockIdx.x < working(grid, late());
  }

  __device__ bool from(const Signals& s, int rank) const {
    return !lost() || !(outcome & kSpoilt || s.silent[rank]);
  }
};

// Block 0's wait, once a peer is late or something is wrong. Returns the outcome.
__device__ inline uint64_t lead(const Signals& s, const Channel& channel, const Step& step,
                                uint64_t count, bool late, int64_t timeout_ns) {
  uint64_t outcome = count << kOutcomeBits | (late ? kLate : 0);
  if (threadIdx.x == 0) ptx::store_relaxed(channel.outcome, outcome);
  const int peer = min(int(threadIdx.x), s.ranks - 1);
  const uint64_t failed_at = *s.failed_at;
  bool arrived = true, failed = false;
  if (threadIdx.x < s.ranks) {
    const Wait wait{channel, arrivals(s, channel, count), nullptr, count, true};
    arrived = await(s, step, wait, peer, Deadline(timeout_ns, failed_at), failed);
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

// Tells a peer, `lines` away, how many combines this rank has read.
__device__ inline void publish(const Signals& s, int peer, int64_t lines, uint64_t combines_read) {
  ptx::store_relaxed(moved(s.released + s.rank, lines), stamp(combines_read));
  if (peer == 0) *s.published = combines_read;
}

// Whether every block has now read the channel's counts, which may then change. One thread of each
// block calls it.
__device__ inline bool is_last_block(const Channel& channel) {
  return atomicInc(channel.blocks_done, gridDim.x - 1) == gridDim.x - 1;
}

// Every thread of the grid makes one before `griddep_wait`, and after it calls `signal` and `wait`.
// A load takes 0.4 us, and so do a hundred instructions. Whatever does not depend on the message
// therefore belongs between those two calls, or before them.
class Exchange {
 public:
  const Signals& s;
  int64_t* lines;     // `s.peer_lines`, in shared memory.
  int64_t bank;       // Of the message that is awaited, in lines. `signal` sets it.
  int64_t spent = 0;  // Nanoseconds of the timeout that have passed before `wait`.

  __device__ Exchange(const Signals& s, int number, const Step& step, const Grid& grid)
      : s(s), channel_(s.channels[number]), step_(step), grid_(grid) {
    __shared__ int64_t shared[kMostRanks];
    lines = shared;
    if (threadIdx.x < s.ranks) lines[threadIdx.x] = s.peer_lines[threadIdx.x];
    __syncthreads();
  }

  // If the step signals, block 0 calls `before` and then sets the flags.
  template <typename Before>
  __device__ void signal(Before before) {
    __shared__ Flag flags[kMostRanks];
    __shared__ uint64_t number;
    __shared__ int64_t its_bank;
    const int peer = threadIdx.x;
    const bool polls = peer < s.ranks, last_warp = threadIdx.x >= blockDim.x - kWarp;
    Marks marks;
    if (polls) {
      sent_ = *channel_.sent, count_ = *channel_.received, silent_ = s.silent[peer];
      combines_read_ = *s.channels[kCombine].received, published_ = *s.published;
      marks = Marks(step_);
    }
    if (signals()) {
      before();
      // Earlier kernels' writes, and this block's, come before the flags. The fence takes longer
      // than all else here, so the last warp makes it while the first get ready.
      if (last_warp) ptx::fence_system();
    }
    if (polls) {
      ++sent_, step_.tag = marks.tag(step_.tag, waits() ? count_ + 1 : sent_);
      const int said = step_.tag | marks.beside_tag();
      if (signals()) flags[peer] = flag_for(s, channel_, sent_, said, peer, lines[peer], silent_);
      if (peer == 0) number = count_ + 1, its_bank = bank_line(channel_, count_);
    }
    __syncthreads();
    if (last_warp && signals()) {
#pragma unroll 1
      for (int to = threadIdx.x % kWarp; to < s.ranks; to += kWarp) flags[to].set();
    }
    count_ = number, bank = its_bank;
    if (threadIdx.x == blockDim.x - 1 && waits() && is_last_block(channel_)) {
      *channel_.received = count_;
    }
  }

  // If the step waits, the blocks that share the work call `work` with an `Arrived`. Any but block
  // 0 may do so twice. `builds_plan` says that they must agree on who was lost, though the call
  // then raises, since later kernels take addresses from their work.
  template <typename Work>
  __device__ void wait(bool builds_plan, Work work) const {
    const bool leads = blockIdx.x == 0, patient = blockIdx.x < grid_.patient;
    bool late = false;
    uint64_t outcome = count_ << kOutcomeBits | kDone;
    // `work` is called in two places, so that the usual one is compiled for no late or lost peer.
    if (__syncthreads_and(poll(late))) {
      finish(outcome);
      if (!waits()) return;
      work(Arrived{kDone});
      if (leads || !guesses() || !patient || !(builds_plan || grid_.patient < grid_.blocks)) return;
      if (!((outcome = follow(s, channel_, count_, true)) & kLate)) return;
    } else {
      outcome = leads
                    ? lead(s, channel_, step_, count_, __syncthreads_or(late), s.timeout_ns - spent)
                    : follow(s, channel_, count_, patient);
      finish(outcome);
    }
    if (const Arrived arrived{unsigned(outcome)}; arrived.works(grid_)) work(arrived);
  }

 private:
  const Channel& channel_;
  Step step_;
  const Grid& grid_;
  uint64_t count_ = 0;
  // Only in the threads that poll, as is the checksum of `step_.tag`.
  uint64_t sent_ = 0, silent_ = 0, combines_read_ = 0, published_ = 0;

  __device__ bool signals() const { return blockIdx.x == 0 && step_.signal != kNoChannel; }
  __device__ bool waits() const { return step_.wait != kNoChannel; }
  __device__ bool guesses() const { return step_.tag & kFatalOnTimeout; }

  // Returns whether this thread's peer was on time.
  __device__ bool poll(bool& late) const {
    const int peer = threadIdx.x;
    if (peer >= s.ranks) return true;
    const bool leads = blockIdx.x == 0, decides = leads || guesses();
    if (leads && combines_read_ != published_) publish(s, peer, lines[peer], combines_read_);
    if (!waits()) return true;
    // Every block reads the flags, since that is what orders its loads after the peers' writes.
    const uint64_t* flag = arrivals(s, channel_, count_) + peer;
    const uint64_t* other = decides ? channel_.dropped + peer : channel_.outcome;
    const uint64_t due = stamp(count_) | step_.tag, on_time = count_ << kOutcomeBits | kDone;
    const unsigned start = ptx::nanoseconds();
    unsigned elapsed = 0;
    bool passed;
    do {
      const uint64_t word = ptx::load_relaxed(other), value = ptx::load_acquire(flag);
      passed = value == due && (decides ? word < count_ && !silent_ : word == on_time);
    } while (!passed && !silent_ &&
             !(late = (elapsed = ptx::nanoseconds() - start) > grid_.patience));
    if (leads && elapsed) ptx::add_relaxed(channel_.waited + peer, elapsed);
    return passed;
  }

  // Ends the wait.
  __device__ void finish(uint64_t outcome) const {
    if (blockIdx.x == 0 && threadIdx.x == 0) {
      if (waits()) ptx::store_relaxed(channel_.outcome, outcome);
      if (waits() && step_.new_serial) *step_.new_serial = int(count_);
      if (signals()) *channel_.sent = sent_;
      if (signals() && sent_ + 1 - count_ > s.window) ptx::store_relaxed(s.reports.overrun, 1);
    }
    // Not before, or the next kernel would hold SMs for as long as a peer is late.
    ptx::griddep_launch_dependents();
  }
};

}  // namespace moe_comm
