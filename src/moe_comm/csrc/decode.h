// The kernels of a decode call. On one node they set and await the flags of signals.h themselves.
// They keep to the formats of the staged kernels, so each rank may use either kind.
#pragma once

#include "copy.h"
#include "signals.h"

namespace moe_comm {

// A launch that waits has `blocks`. While a peer is late, all but the first `patient` of them exit.
struct Grid {
  int blocks;
  int threads;   // If it waits, a warp more than there are ranks.
  int patient;   // At most `blocks`.
  int patience;  // Nanoseconds, after which a peer is late.
};

enum Layout { kExpert, kRank, kBatched };

// As in formats/maps.py and plan.py.
struct RecvMaps {
  int* bounds;
  int* owners;
  int* tokens;
  int* origins;
  int* inbox_rows;
  int* num_valid;
  int* rows;
  int* slots;
  float* weights;
};

struct BatchMeta {
  int* counts;
  int* offsets;
  char* topk_idx;
  float* topk_weights;
};

struct KeptMeta {
  int* counts;
  int* offsets;
  int* topk_idx;
  float* topk_weights;
  int* overflowed;
};

// The work of `build_recv_maps`, and the pull. Rows are aligned to 16 bytes, scales have 4 bytes,
// and K is at most 32.
struct Place {
  Grid grid;
  const int* routing;  // The base of the heap.
  int records_at;
  int most_records;  // That an owner has room for.
  Plane src;         // As if this rank's outbox were at the base of the heap.
  Plane src_scales;
  Plane dst;  // A group is an expert's rows in the batched layout. In others its stride is zero.
  Plane dst_scales;
  int row_bytes;  // Zero if the owners have pushed the rows.
  int scale_count;
  RecvMaps maps;
  BatchMeta meta;
  KeptMeta kept;
  int id_bytes;
  uint64_t* seen;
  uint64_t* overflow;
  int layout;
  int align;
  int capacity;
  int pitch;
  int experts;  // On this rank.
  int top_k;
  int fanout;
};

// Signals a dispatch, or waits for it and places it, or both, as `step` says.
struct Receive {
  Step step;
  const int* zeros;
  Place place;
};

// Places a dispatch that came by direct puts, and that rdma.h's kernel has awaited.
struct Unpack {
  const int64_t* origins;  // [R]: the lines to each owner's node message.
  int header_at;
  const int* distances;  // [R]
  int* counts;           // As in `NodeRecvMaps`.
  Place place;
};

// An expert rank's sums, written to the owners' inboxes. It waits for nobody.
struct Push {
  Sum sum;
  const int* slots;  // If there are any, no sum is made: each term goes to its slot's row.
  Grid grid;
  int likely;  // So many tokens or fewer are shared out before their number has been read.
};

// Signals a combine, or waits for it and makes the owner's sums, or both, as `step` says.
// The sum's rows, or with `in_place` their numbers, are given as if the inbox were at the heap's
// base.
struct Collect {
  Step step;
  Grid grid;
  Sum sum;
  bool in_place;  // A signal then first sends each owner the row numbers of `maps`.
  RecvMaps maps;
  int room;  // The tokens that `maps` can hold,
  int fan;   // and the entries of each.
  int first_row;
};

// A channel's memory for the LL protocol (ll.cuh). Sizes are in bytes.
struct LLBuffer {
  char* base;  // Symmetric, with two banks.
  int bank_bytes;
  int tokens;  // That an owner has room for.
  int row_stride;
  int owner_stride;  // In a dispatch, each owner has its routing, and then a row for each record.
  int rows_at;
  uint64_t* epoch;   // In which the buffer was last cleared.
  uint64_t* joined;  // The sending blocks that are done with the channel's state.
};

// A whole dispatch, whose rows are in this rank's outbox.
struct LLDispatch {
  Receive receive;
  LLBuffer buffer;
  const int* routing;  // For each rank: its header and records, which have yet to be sent.
  int routing_stride;  // In words.
  int tokens;
  bool zero_copy;
};

// A whole combine. Both parts have one grid.
struct LLCombine {
  Push push;  // If the sum is `in_place`, its destination has only the maps.
  Collect collect;
  LLBuffer buffer;
};

// For the current device. Each loads its kernels now, so that a graph capture does not have to.
struct ReceiveKernel {
  Signals signals;
  bool use_pdl;
  ReceiveKernel(const Signals& signals, bool use_pdl);
  void run(const Receive& job, cudaStream_t stream) const;
};

struct UnpackKernel {
  int ranks;
  bool use_pdl;
  UnpackKernel(int ranks, bool use_pdl);
  void run(const Unpack& job, cudaStream_t stream) const;
};

struct PushKernel {
  int ranks;
  bool use_pdl;
  PushKernel(const Signals& signals, bool use_pdl);
  void run(const Push& job, cudaStream_t stream) const;
};

struct CollectKernel {
  Signals signals;
  bool use_pdl;
  CollectKernel(const Signals& signals, bool use_pdl);
  void run(const Collect& job, cudaStream_t stream) const;
};

struct LLDispatchKernel {
  Signals signals;
  bool use_pdl;
  LLDispatchKernel(const Signals& signals, bool use_pdl);
  void run(const LLDispatch& job, cudaStream_t stream) const;
};

struct LLCombineKernel {
  Signals signals;
  bool use_pdl;
  LLCombineKernel(const Signals& signals, bool use_pdl);
  void run(const LLCombine& job, cudaStream_t stream) const;
};

}  // namespace moe_comm
