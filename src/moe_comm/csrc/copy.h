// Copies and sums rows by row maps, in memory that this GPU can address, its peers' heaps included.
// The fields are those of `Rows`, `Span` and `Terms` (formats/rows.py). Strides are in bytes.
#pragma once

#include <cuda_runtime.h>

#include <cstdint>

namespace moe_comm {

struct Plane {
  char* base;
  int64_t row_stride;
  int64_t col_stride;
  int64_t group_stride;
  int group_rows;  // Zero if rows are evenly spaced.
};

struct Side {
  Plane data;  // Contiguous within a row.
  Plane scales;
  const int* row_map;
  const int64_t* table;
  const int* peers;
};

struct Copy {
  Side src;
  Side dst;
  int row_bytes;
  int scale_count;
  int scale_bytes;  // Of one scale.
  int fan;
  int most;
  const int* bounds;  // The first item and the end; or else they are 0 and `most`.
  const char* zeros;  // A row of zeros, read in place of a missing row.
  int own_peer;       // A row for this peer is not copied; its number stands in its place. Or -1.
  unsigned* draws;    // For `Run`. It is zero between launches, which must not overlap.
};

class RowCopy {
 public:
  // For the current device. It loads the kernels now, so that a graph capture does not have to.
  // `tma` allows TMA (cp.async.bulk) where the GPU has it and the rows are aligned to 16 bytes.
  RowCopy(int sms, bool use_pdl, bool tma);

  void run(const Copy& job, cudaStream_t stream) const;

 private:
  int sms_;
  bool use_pdl_;
  int buffer_bytes_ = 0;  // Shared memory for TMA; zero if it is not used.
};

enum Type { kBfloat16, kFloat16, kFloat32 };

// Rows are aligned to 16 bytes and have no scales, and `fan` is at most 32.
struct Sum {
  Side src;
  Side dst;
  const int64_t* map_table;
  const int* bounds;
  const int* num_valid;
  const float* weights;
  const int* ranks;
  const int64_t* silent;
  int type;
  int row_bytes;
  int fan;
  int most;
  float scale;
  Plane own;        // The rows that `Copy` left in place,
  int own_rank;     // which are the terms from this rank; or -1.
  unsigned limit;   // Of row numbers that are read from an inbox, which a fault can spoil.
  unsigned* draws;  // As in `Copy`. With none, each warp has one run.
};

// Uses TMA, and so needs SM90 or later.
class RowReduce {
 public:
  RowReduce(int sms, bool use_pdl);

  void run(const Sum& job, cudaStream_t stream) const;

 private:
  int sms_;
  bool use_pdl_;
  int buffer_bytes_;
};

}  // namespace moe_comm
