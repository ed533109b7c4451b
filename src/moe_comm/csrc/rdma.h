// Messages between nodes. formats/node_message.py defines distance, position and slot.
#pragma once

#include "signals.h"

namespace moe_comm {

// A sequence of messages. Message n uses bank n % banks.
//
// With `arrived`, each rank puts one to its relay on every other node. With `passed`, a rank tells
// its node's ranks of its own message and of each one that arrives, and waits for theirs.
struct RdmaChannel {
  int64_t bank_lines;
  int banks;
  int64_t slot_lines;
  int64_t timeout_ns;
  uint64_t* arrived;  // Symmetric, [banks, N] by distance, a line each.
  uint64_t* passed;   // Symmetric, [R] by position.
  uint64_t* sent;
  uint64_t* received;
  // [R + 1]: the lines to each rank's rows, and last to this rank's first slot,
  const int64_t* first_read;     // to read in bank 0,
  const int64_t* first_written;  // to write there,
  int64_t* write_table;          // for the next message that is sent,
  int64_t* read_table;           // and for the message that was last awaited.
  uint64_t* waited;              // [R]: nanoseconds spent waiting for each rank.
};

// With `put`, sends the node at distance k the `counts[k]` rows of its slot and `header_bytes[k]`
// in front of them. With `wait`, then waits for the channel's next message from each of its
// senders.
//
// A step with `head_words` only waits, and rewrites each message before it passes it on. Its
// `counts` are those of the rows that arrive. Without them it reads the sizes from each head.
struct RdmaStep {
  bool put;
  bool wait;
  int channel;
  int tag;
  int* serial;  // These three as in `Step`.
  int* new_serial;
  const unsigned* global_scale;
  const int* counts;
  const int* header_bytes;
  int row_bytes;
  int head_words;
  int record_words;
};

struct Network {
  int nodes;
  int node_size;
  int local_rank;
  int sms;
  bool use_pdl;
  int window;  // The most messages that a channel may have sent and not received.
  int64_t zeros_line;
  char* heap;
  const int* ranks;           // [R] by position.
  const int* pes;             // [N] by distance: NVSHMEM's number for this rank's relay there.
  const int64_t* peer_lines;  // [G]: from this heap to that of each rank of this node.
  uint64_t* skipped;          // [R]: nonzero for a rank that is no longer waited for or sent to.
  uint64_t* failed_rank;      // Zero, or the tag that names a rank whose loss was fatal.
  uint64_t* failed_at;        // As in `Signals`.
  uint64_t* blocks_done;
  uint64_t* puts;  // [3, N]: messages, bytes of rows, and bytes in front of those.
  int rewriters;   // The blocks that rewrite messages (rewrite.cuh).
  int64_t front_room;
  uint64_t* rewrites;   // [N, 1 + rewriters]
  uint64_t* rewritten;  // A running count of bytes.
  Reports reports;
  RdmaChannel channels[3];

  void run(const RdmaStep& step, cudaStream_t stream) const;
};

// Joins the NVSHMEM world that is up, and loads the kernels ahead of any graph capture.
void attach();

// Whether puts go by IBGDA or GPUNetIO's GDAKI. If one fails to start, NVSHMEM turns to a CPU
// thread and reports nothing.
bool puts_from_gpu();

}  // namespace moe_comm
