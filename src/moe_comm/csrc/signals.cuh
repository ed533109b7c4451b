// Setting and awaiting the flags of signals.h, for every kernel that does so.
#pragma once

#include "flags.cuh"

namespace moe_comm {

constexpr uint64_t kLeft = uint64_t{1} << 62;  // In place of a count of dropped messages.

__device__ inline int64_t bank_line(const Channel& channel, uint64_t message) {
  const unsigned bank = unsigned(message) & (channel.banks - 1);
  return channel.first_line + uint64_t(bank) * unsigned(channel.bank_lines);
}

// The flags that tell of a channel's message number `count`, counted from one.
__device__ inline uint64_t* arrivals(const Signals& s, const Channel& channel, uint64_t count) {
  return channel.arrived + count % kFlagBanks * s.ranks;
}

struct alignas(16) Flag {
  uint64_t* address;
  uint64_t value;

  __device__ void set() const { ptx::store_relaxed(address, value); }  // Fence first.
};

// The flag that tells a peer, `lines` away, of message number `sent`. It moves on to the next bank.
__device__ inline Flag flag_for(const Signals& s, const Channel& channel, uint64_t sent, int tag,
                                int peer, int64_t lines, uint64_t silent) {
  channel.write_table[peer] = lines + bank_line(channel, sent);
  if (silent == kMasked) return {moved(channel.dropped + s.rank, lines), sent};
  return {moved(arrivals(s, channel, sent) + s.rank, lines), stamp(sent) | tag};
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
__device__ inline bool await(const Signals& s, const Step& step, const Wait& wait, int peer,
                             const Deadline& deadline, bool& failed) {
  const bool silent = s.silent[peer];
  uint64_t flag;
  int64_t elapsed = 0;
  bool dropped, left;
  while (true) {
    const uint64_t word = ptx::load_relaxed(wait.channel.dropped + peer);
    flag = ptx::load_acquire(wait.flags + peer);
    left = word == kLeft, dropped = wait.message && !left && word >= wait.count;
    if (left) {  // The flags that it set before it left still count.
      ptx::fence_system();
      flag = ptx::load_acquire(wait.flags + peer);
    }
    if (flag < stamp(wait.count) && wait.or_flags) {
      flag = taking_offers(ptx::load_acquire(wait.or_flags + peer), wait.count);
    }
    if (flag >= stamp(wait.count) || silent || dropped || left) break;
    if (deadline.over(s.reports, elapsed = deadline.elapsed())) break;
  }
  if (silent) return false;
  if (elapsed) ptx::add_relaxed(wait.channel.waited + peer, elapsed);
  if (wait.message && differs(s.reports, flag, wait.count, step.tag, peer)) {
    s.silent[peer] = kDiffers;  // It is still sent flags, so that it sees the difference too.
    failed = true;
    return false;
  }
  if (flag >= stamp(wait.count) && !dropped) {
    if (wait.message) overflowed(s.reports, flag, peer == s.rank);
    return true;
  }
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

// Records the first fatal fault. Every thread of the block calls it.
__device__ inline void report_failure(const Signals& s, bool failed, uint64_t failed_at) {
  if (__syncthreads_or(failed) && !failed_at && threadIdx.x == 0) {
    *s.failed_at = ptx::nanoseconds(), report_timeout(s.reports);
  }
}

}  // namespace moe_comm
