// Epoch flags between the ranks of one node. Only this kernel, and those of chain.h, decode.h
// and rdma.h, wait for other ranks.
#pragma once

#include <cuda_runtime.h>

#include <cstdint>

namespace moe_comm {

constexpr int kLine = 128;  // Bytes. Offsets into and between heaps are counted in lines.
constexpr int kNoChannel = -1;
constexpr int kDispatch = 0;
constexpr int kCombine = 1;
// No peer is further ahead than this, so a message's tag lasts until it is read.
constexpr int kFlagBanks = 4;

// What must be over on every peer before the stream goes on.
enum Barrier {
  kNoBarrier = 0,
  kWaitBankFree = 1,  // The last combine that used the next bank.
  kWaitReaders = 2,   // Every combine that this rank has received.
  kWaitCounts = 3,    // All that precedes the next dispatch's rows, which may include its routing.
  kLeave = 4,         // Nothing. It tells every peer that no more messages will come.
};

// A sequence of messages from every rank to every rank. Message n uses bank n % banks.
struct Channel {
  int64_t first_line;
  int64_t bank_lines;
  int banks;          // A power of two.
  uint64_t* arrived;  // Symmetric, [kFlagBanks, R]: how many messages each peer has sent.
  uint64_t* dropped;  // Symmetric, [R]: the same, from a peer that has given up on this rank.
  uint64_t* sent;
  uint64_t* received;
  int64_t* write_table;   // [R]: each rank's bank for the next message that is sent.
  int64_t* read_table;    // [R + 1]: the same for the last one awaited, then this rank's again.
  uint64_t* waited;       // [R]: nanoseconds spent waiting for each rank.
  uint64_t* outcome;      // Of a decode kernel's wait (decode.cuh),
  unsigned* blocks_done;  // and how many of its blocks have read that.
};

// Words of the record in host memory (formats/status.py).
struct Reports {
  const uint64_t* abandon;  // Set by the host, to end all waits.
  uint64_t* overrun;
  uint64_t* mismatch;
  uint64_t* timeout;
  uint64_t* silent;      // [R]
  uint64_t* overflowed;  // [2]: in a forward pass, and in a backward pass.
};

// Signals a message on one channel, passes a barrier, and then awaits a message on one channel.
struct Step {
  int signal;
  int barrier;
  int wait;
  int tag;
  int64_t routing_lines;  // Between owners' routing, in a dispatch's bank.
  // If the call follows a plan: its serial number, which joins the tag, and whether it overflowed.
  int* serial;
  int* new_serial;               // If it makes one: where the wait leaves the message's number.
  const unsigned* global_scale;  // Of a cast to NVFP4. Its bits join the tag too.
};

struct Signals {
  int rank;
  int ranks;
  bool use_pdl;
  int window;  // The most messages that a channel may have sent and not received.
  int64_t timeout_ns;
  int64_t zeros_line;
  const int64_t* peer_lines;  // [R]: from this heap to each peer's.
  uint64_t* released;         // Symmetric, [R]: how many combines each peer has finished reading.
  uint64_t* routed;        // Symmetric, [R]: the last dispatch whose routing each peer has written.
  uint64_t* published;     // What this rank last wrote to its peers' `released`.
  uint64_t* silent;        // [R]: nonzero for a rank that is no longer waited for.
  uint64_t* failed_at;     // The time of the first fatal fault, or zero.
  int64_t* routing_table;  // [R]: each owner's routing for the last dispatch that was awaited.
  Reports reports;
  Channel channels[2];

  void run(const Step& step, cudaStream_t stream) const;
};

// Loads the kernel now, so that a graph capture does not have to.
void prepare_signals();

}  // namespace moe_comm
