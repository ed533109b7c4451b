// Messages between nodes. Distance, seat, position and slot mean what they do in parcels.py.
#pragma once

#include "signals.h"

namespace moe_comm {

// A sequence of messages. Message n uses bank n % banks.
//
// With `arrived`, each rank puts one to the rank in its seat on every other node. With `passed`, a
// rank tells its node-mates of its own message and of each one that arrives, and waits for theirs.
struct Link {
  int64_t bank_lines;
  int banks;
  int64_t slot_lines;
  int64_t timeout_ns;
  uint64_t* arrived;  // Symmetric, [banks, N] by distance, a line each.
  uint64_t* passed;   // Symmetric, [R] by position.
  uint64_t* sent;
  uint64_t* received;
  // [R + 1]: the lines to each rank's rows, and last to this rank's first slot,
  const int64_t* first_table;  // in bank 0,
  int64_t* write_table;        // for the next message that is sent,
  int64_t* read_table;         // and for the message that was last collected.
  uint64_t* waited;            // [R]: nanoseconds spent waiting for each rank.
};

struct Network {
  int nodes;
  int seats;
  int seat;
  int sms;
  bool chained;
  int window;  // The most messages that a link may have sent and not received.
  int64_t zeros_line;
  char* heap;
  const int* ranks;           // [R] by position. A rank is also NVSHMEM's PE.
  const int64_t* mate_lines;  // [G]: from this heap to each node-mate's.
  uint64_t* skipped;          // [R]: nonzero for a rank that is no longer waited for or sent to.
  uint64_t* culprit;          // Zero, or the tag that names a rank whose loss was fatal.
  uint64_t* failed_at;        // As in `Signals`.
  uint64_t* blocks_done;
  uint64_t* puts;  // [3, N]: messages, bytes of rows, and bytes in front of those.
  Reports reports;
  Link links[3];
};

// Joins the NVSHMEM world that is up, and loads the kernels ahead of any graph capture.
void attach();

// Sends the node at distance k its slot's `counts[k]` rows, and `leads[k]` bytes in front of them.
void post(const Network& network, int link, int tag, const int* counts, const int* leads,
          int row_bytes, cudaStream_t stream);

// Waits for the link's next message from every rank that sends one.
void collect(const Network& network, int link, int tag, cudaStream_t stream);

}  // namespace moe_comm
