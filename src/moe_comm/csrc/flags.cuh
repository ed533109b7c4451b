// What the kernels that set and await flags share.
#pragma once

#include "ptx.cuh"
#include "signals.h"

namespace moe_comm {

// A flag counts messages in its high bits. The low ones hold the last tag (formats/tags.py), and
// the one between them says that the message's plan has left out rows.
constexpr int kTagBits = 24, kOverflowed = 1 << kTagBits, kCountShift = kTagBits + 1;
constexpr int kFatalOnTimeout = 1 << 22;  // In a tag: the call fails if it loses a rank.
constexpr int kBackward = 1 << 3;         // In the tag of a call that follows a plan.

constexpr int kChecksumStep = 1 << 9, kChecksum = kFatalOnTimeout - kChecksumStep;

// What a step's flags say that only the device knows.
struct Marks {
  static constexpr unsigned kOne = 0x3F800000;  // The bits of the default global scale.
  unsigned serial = 0, overflowed = 0, scale = kOne;

  Marks() = default;

  template <typename Step>
  __device__ explicit Marks(const Step& step) {
    if (step.serial) serial = step.serial[0], overflowed = step.serial[1];
    if (step.global_scale) scale = *step.global_scale;
  }

  // The tag of message number `count`. The scale's hash changes with that number, so that no two
  // scales collide for long.
  __device__ int tag(int given, uint64_t count) const {
    const unsigned hash = (scale - kOne) * (2 * unsigned(count) + 1) * 0x9E3779B1u >> 19;
    return (given & ~kChecksum) | ((given + (serial + hash) * kChecksumStep) & kChecksum);
  }

  __device__ int beside_tag() const { return overflowed ? kOverflowed : 0; }
};

// Why a rank is no longer waited for.
constexpr int kMasked = 1, kDiffers = 2;

__device__ inline uint64_t stamp(uint64_t messages) { return messages << kCountShift; }

// An *offer* of message number `count` by the LL protocol (ll.cuh) stands where that message's flag
// will, and counts one message less. To a kernel that waits for the flag, nothing has come yet.
__device__ inline uint64_t offer_of(uint64_t count, int tag) { return stamp(count - 1) | tag; }

// Turns an offer into a flag, for a wait that only has to know that the peer has begun the call.
__device__ inline uint64_t taking_offers(uint64_t flag, uint64_t count) {
  return flag > stamp(count - 1) && flag < stamp(count) ? flag + stamp(1) : flag;
}

__device__ inline int tag_of(uint64_t flag) { return flag % (1 << kTagBits); }

__device__ inline uint64_t* moved(uint64_t* flag, int64_t lines) {
  return flag + lines * (kLine / int64_t{sizeof(uint64_t)});
}

// Reports a flag that belongs to this very message, but to another kind of call.
__device__ inline bool differs(const Reports& reports, uint64_t flag, uint64_t messages, int tag,
                               int rank) {
  if (flag >> kCountShift != messages || tag_of(flag) == tag) return false;
  const uint64_t tags = uint64_t(tag_of(flag)) << kTagBits | tag;
  ptx::store_relaxed(reports.mismatch, uint64_t(rank + 1) << 2 * kTagBits | tags);
  return true;
}

// Reports a message's flag that is marked `kOverflowed`, and returns whether it is. A rank's `own`
// overflow is on record already, except as that of a backward pass.
__device__ inline bool overflowed(const Reports& reports, uint64_t flag, bool own) {
  if (!(flag & kOverflowed)) return false;
  const bool backward = flag & kBackward;
  if (backward || !own) ptx::store_relaxed(reports.overflowed + backward, 1);
  return true;
}

// How long one kernel waits. After a fatal fault other ranks stop calling, through no fault of
// their own, so what is still queued gets only a short while in all and blames nobody.
struct Deadline {
  static constexpr int64_t kDrain = 2'000'000'000, kBeforeAsking = 1'000'000;
  uint64_t start;
  int64_t limit;
  bool draining;

  __device__ Deadline(int64_t timeout_ns, uint64_t failed_at)
      : start(ptx::nanoseconds()), limit(timeout_ns), draining(failed_at) {
    if (draining) limit = min(limit, kDrain - int64_t(start - failed_at));
  }

  __device__ int64_t elapsed() const { return ptx::nanoseconds() - start; }

  // The host's word is slow to read, so a short wait does not look at it.
  __device__ bool over(const Reports& reports, int64_t elapsed) const {
    return elapsed >= limit || (elapsed > kBeforeAsking && ptx::load_relaxed(reports.abandon));
  }
};

__device__ inline void report_timeout(const Reports& reports) {
  ptx::fence_system();  // The host finds the whole list of ranks once it sees this.
  ptx::store_relaxed(reports.timeout, 1);
}

}  // namespace moe_comm
