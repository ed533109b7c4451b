// The LL protocol, as NCCL has it: each 64-bit *cell* holds 32 bits of data and a flag, so that a
// message needs no fence. CUDA promises that such a word is read as it was written.
//
// A rank offers a message in this form, and sends it without waiting for an answer. If every rank
// has offered, all read the cells. A rank that sees anything else sends the message again in the
// ordinary way, and so its peers need know nothing of LL. Each rank sees every flag, and replaces
// its offer only after it has seen one that is no offer, so they all decide alike.
//
// The grid has two rows of blocks. Those of the first send and never wait, and those of the second
// receive. Blocks start in order, so a waiting one never keeps a sender of its own grid from an SM.
//
// Two banks suffice: a rank offers n + 2 after every peer has sent n + 1, and so has read n.
#pragma once

#include "decode.cuh"

namespace moe_comm {

constexpr int kLLThreads = 256, kRoles = 2;
constexpr int kCell = sizeof(uint64_t);
// A cell's flag is the low bits of its message's number. They repeat in the next epoch.
constexpr int kEpochBits = 31;

__device__ inline bool sends() { return blockIdx.y == 0; }

// Block 0 alone, as it is when it sends a message again.
__host__ __device__ inline Grid alone() { return {1, kLLThreads, 1, 0}; }

__device__ inline uint64_t cell_of(unsigned data, unsigned flag) {
  return uint64_t(flag) << 32 | data;
}

// A row in cells. Each step of a warp becomes two, which hold the halves of its lanes' vectors.
struct LLRow {
  char* start;
  unsigned flag;

  __device__ char* vector(int at) const { return start + unsigned(at + (at & -kStep)); }

  __device__ void store(int at, uint4 v) const {
    ptx::store_relaxed_pair(vector(at), cell_of(v.x, flag), cell_of(v.y, flag));
    ptx::store_relaxed_pair(vector(at) + kStep, cell_of(v.z, flag), cell_of(v.w, flag));
  }
};

// The cells of a vector, which may not have arrived.
struct LLVector {
  uint4 low, high;

  __device__ void load(const char* cells) {
    low = ptx::load_relaxed_pair(cells), high = ptx::load_relaxed_pair(cells + kStep);
  }

  // Nonzero if a cell has another flag.
  __device__ unsigned lacks(unsigned flag) const {
    return (low.y ^ flag) | (low.w ^ flag) | (high.y ^ flag) | (high.w ^ flag);
  }

  __device__ uint4 data() const { return {low.x, low.z, high.x, high.z}; }
};

// Bounds one thread's wait for cells of a rank that has made its offer.
class CellWait {
 public:
  __device__ bool goes_on(const Signals& s, int rank) {
    const uint64_t now = ptx::nanoseconds();
    if (!start_) start_ = now;
    if (now - start_ < Deadline::kBeforeAsking) return true;
    if (ptx::load_relaxed(s.failed_at)) return false;
    if (now - start_ < s.timeout_ns && !ptx::load_relaxed(s.reports.abandon)) return true;
    s.silent[rank] = kMasked, ptx::store_relaxed(s.reports.silent + rank, kMasked);
    report_timeout(s.reports), ptx::store_relaxed(s.failed_at, now);
    return false;
  }

 private:
  uint64_t start_ = 0;
};

// Every thread of the grid makes one after `griddep_wait`, and calls `settle`.
//
// A sender then calls `send`, with what to do if there is an offer and if there is none. A receiver
// calls `is_taken`. If that fails, block 0 calls `withdraw`, and all go on with the exchange.
class Offer {
 public:
  uint64_t count;  // The message's number.
  unsigned flag;
  bool is_made;

  __device__ Offer(Exchange& exchange, int number, const Step& step, const LLBuffer& buffer)
      : exchange_(exchange),
        s(exchange.s),
        channel_(s.channels[number]),
        step_(step),
        buffer_(buffer) {
    const uint64_t sent = *channel_.sent, epoch = *buffer.epoch;
    count = *channel_.received + 1;
    const Marks marks(step);
    bool silent = false;
    if (polls()) {
      silent = s.silent[threadIdx.x], failed_at_ = *s.failed_at;
      combines_read_ = *s.channels[kCombine].received, published_ = *s.published;
    }
    flag = unsigned(count) | 1u << kEpochBits;
    due_ = offer_of(count, marks.tag(step.tag, count));
    is_stale_ = epoch != count >> kEpochBits;
    is_made = sent + 1 == count && !(is_stale_ || silent || marks.overflowed);
  }

  // The message's bank in this rank's heap, or in a peer's.
  __device__ char* bank() const { return buffer_.base + unsigned(count % 2) * buffer_.bank_bytes; }
  __device__ char* bank(int peer) const { return bank() + exchange_.lines[peer] * kLine; }

  // No offer is made unless the message `fits` for every thread. All blocks must find the same.
  __device__ void settle(bool fits) { is_made = __syncthreads_and(fits && is_made); }

  template <typename InCells, typename Plainly>
  __device__ void send(InCells in_cells, Plainly plainly) const {
    const bool reports = threadIdx.x == blockDim.x - 1;
    if (__builtin_expect(is_made, true)) {
      if (blockIdx.x == 0 && polls()) {
        const int64_t lines = exchange_.lines[threadIdx.x];
        ptx::store_relaxed(moved(arrivals(s, channel_, count) + s.rank, lines), due_);
        if (combines_read_ != published_) publish(s, threadIdx.x, lines, combines_read_);
      }
      if (reports) ptx::add_relaxed(buffer_.joined, 1);
      ptx::griddep_launch_dependents();
      return in_cells();
    }
    plainly();
    __syncthreads();
    if (reports) ptx::add_release_gpu(buffer_.joined, 1);
  }

  // Waits until every rank has offered, and then counts the message as sent and received.
  __device__ bool is_taken() {
    if (!is_made) return false;
    const int peer = threadIdx.x;
    const bool leads = blockIdx.x == 0, counts = threadIdx.x == blockDim.x - 1;
    const Deadline deadline(s.timeout_ns, failed_at_);
    int64_t waited = 0;
    while (true) {
      bool offered = true, declined = false;
      if (leads && counts && !(offered = ptx::load_relaxed(buffer_.joined) == gridDim.x)) {
        declined = deadline.elapsed() > s.timeout_ns;
      }
      if (polls()) {
        // An offer that a peer made before it left still counts, so this comes first.
        const bool gone =
            waited > Deadline::kBeforeAsking && ptx::load_acquire(channel_.dropped + peer) >= count;
        // It need not order the reads of the cells, which have flags of their own.
        const uint64_t value = ptx::load_relaxed(arrivals(s, channel_, count) + peer);
        if (!(offered = value == due_)) {
          waited = deadline.elapsed();
          declined = gone || value > stamp(count - 1) || deadline.over(s.reports, waited);
        }
      }
      if (__syncthreads_and(offered)) break;
      if (__syncthreads_or(declined)) {
        // Ranks that are alive need a moment to replace their offers.
        const int64_t spent = min(deadline.elapsed(), s.timeout_ns - Deadline::kDrain / 4);
        exchange_.spent = max(spent, int64_t{0});
        add_waited(waited);
        return false;
      }
    }
    // Not before, or the next kernel would hold SMs for as long as a peer is late.
    ptx::griddep_launch_dependents();
    add_waited(waited);
    if (leads && polls()) {
      channel_.write_table[peer] = exchange_.lines[peer] + bank_line(channel_, count);
      if (peer == 0 && step_.new_serial) *step_.new_serial = int(count);
    }
    if (leads && counts) *buffer_.joined = 0;
    if (counts && is_last_block(channel_)) *channel_.sent = *channel_.received = count;
    return true;
  }

  // Waits for the senders, whose writes the flags will announce. It clears old cells if that is
  // due: no peer sends the next message before it has this one.
  __device__ void withdraw() const {
    bool failed = false;
    if (threadIdx.x == 0) {
      const Deadline deadline(s.timeout_ns, 0);
      while (ptx::load_acquire_gpu(buffer_.joined) < gridDim.x && !failed) {
        failed = deadline.over(s.reports, deadline.elapsed());
      }
      *buffer_.joined = 0, *buffer_.epoch = count >> kEpochBits;
      if (failed) report_timeout(s.reports);
    }
    // In place of half a message, the peers learn that this rank has given up.
    if (__syncthreads_or(failed) && polls()) s.silent[threadIdx.x] = kMasked;
    for (int at = threadIdx.x * kVector; is_stale_ && at < 2 * buffer_.bank_bytes;
         at += blockDim.x * kVector) {
      *reinterpret_cast<uint4*>(buffer_.base + at) = {};
    }
    __syncthreads();
  }

 private:
  Exchange& exchange_;
  const Signals& s;
  const Channel& channel_;
  const Step& step_;
  const LLBuffer& buffer_;
  uint64_t due_, failed_at_ = 0, combines_read_ = 0, published_ = 0;
  bool is_stale_;

  __device__ bool polls() const { return threadIdx.x < s.ranks; }

  __device__ void add_waited(int64_t waited) const {
    if (blockIdx.x == 0 && waited) ptx::add_relaxed(channel_.waited + threadIdx.x, waited);
  }
};

}  // namespace moe_comm
