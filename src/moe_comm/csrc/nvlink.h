// Moves rows by row maps between memory that this GPU can address, its peers' heaps included.
// The fields mean what they do in `Rows` and `Span` (rows.py). Strides are in bytes.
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

struct Move {
  Side src;
  Side dst;
  int row_bytes;
  int scale_count;
  int scale_bytes;  // Of one scale.
  int fan;
  int most;
  const int* bounds;  // The first item and the end.
  const char* zeros;  // A row of zeros, read in place of a missing row.
};

class Mover {
 public:
  // For the current device. It loads the kernels now, so that a graph capture does not have to.
  // `bulk` allows bulk copies where the GPU has them and the rows are aligned to 16 bytes.
  Mover(int sms, bool chained, bool bulk);

  void move(const Move& job, cudaStream_t stream) const;

 private:
  int sms_;
  bool chained_;
  int buffer_bytes_ = 0;  // Shared memory for bulk copies; zero if they are not used.
};

}  // namespace moe_comm
