// The kernels of a decode call on one node. They set and await the flags of signals.h themselves,
// and keep to the formats of the staged kernels, so each rank may use either kind.
#pragma once

#include "copy.h"
#include "signals.h"

namespace moe_comm {

// A launch that waits has `blocks`. While a peer is late, all but the first `patient` of them exit.
struct Grid {
  int blocks;
  int threads;  // 512, which leaves room for PDL to load the next kernel, or 1,024.
  int patient;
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

// Signals a dispatch if `step` says so, and waits for it. Then does the work of `build_recv_maps`,
// and pulls the rows. They are aligned to 16 bytes, scales have 4 bytes, and K is at most 32.
struct Receive {
  Step step;
  Grid grid;
  const int* routing;  // The base of the heap. The step says where each owner's routing is.
  const int* zeros;
  int records_at;
  Plane src;  // As if this rank's outbox were at the base of the heap.
  Plane src_scales;
  Plane dst;  // A group is an expert's rows in the batched layout. In others its stride is zero.
  Plane dst_scales;
  int row_bytes;  // Zero if the owners have pushed the rows.
  int scale_count;
  RecvMaps maps;
  BatchMeta meta;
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

// An expert rank's sums, written to the owners' inboxes. It waits for nobody.
struct Push {
  Sum sum;
  const int* slots;  // If there are any, no sum is made: each term goes to its slot's row.
  Grid grid;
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

// For the current device. Each loads its kernels now, so that a graph capture does not have to.
struct ReceiveKernel {
  Signals signals;
  bool use_pdl;
  ReceiveKernel(const Signals& signals, bool use_pdl);
  void run(const Receive& job, cudaStream_t stream) const;
};

struct PushKernel {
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

}  // namespace moe_comm
