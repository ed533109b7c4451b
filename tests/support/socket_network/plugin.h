// What NVSHMEM 3.4 and a transport plugin pass to each other. Its wheels have no header for this.
// Members that the plugin does not use are padding here.
#pragma once

#include <cstddef>
#include <cstdint>

namespace plugin {

constexpr int kVersion = 30000;
constexpr int kConnected = 2;
constexpr int kReachedByCpu = 16 | 32 | 64;  // For writes, reads and atomics.

enum Operation { kPut = 1, kPutValue = 2 };
enum Atomic { kSet = 3, kAdd = 4, kSignal = 8, kSignalSet = 9, kSignalAdd = 10 };

struct Bootstrap {
  int unused[5];
  int (*all_gather)(const void* mine, void* all, int bytes, Bootstrap*);
};

struct Place {
  char* address;  // In the process that has the memory.
  uint64_t unused[2];
};

// These four are passed by value.
struct CopyVerb {
  int operation;
  int unused[2];
  void* stream;
};
struct CopySize {
  size_t count;
  int each;
  ptrdiff_t strides[2];
};
struct AtomicVerb {
  int operation;
  int unused[3];
};
struct AtomicSize {
  int type;
  int bytes;
};

struct AtomicTarget {
  Place place;
  uint64_t unused[4];
  uint64_t value;
};

struct Transport {
  int version;
  int inline_code;
  int* capabilities;
  int (*can_reach)(int* how, void* peer, Transport*);
  int (*connect)(Transport*, int* nics, int count);
  int (*register_memory)(void* handle, void* start, size_t bytes, Transport*, bool local);
  int (*release_memory)(void* handle, Transport*);
  int (*finalize)(Transport*);
  int (*show)(Transport*, int style);
  int (*progress)(Transport*);
  int (*copy)(Transport*, int pe, CopyVerb, Place* remote, Place* local, CopySize, int by_proxy);
  int (*atomic)(Transport*, int pe, void* result, AtomicVerb, AtomicTarget*, AtomicSize, int);
  void* fence;  // Null says that a link keeps its operations in order.
  int (*quiet)(Transport*, int pe, int by_proxy);
  void* unused_calls[3];
  Bootstrap* bootstrap;
  void* unused_state[4];
  int attributes;
  int nics;
  bool atomics_complete_on_quiet;
  bool is_initialized;
  bool no_proxy;
  uint64_t unused_heap[2];
  uint64_t longest_copy;
  int unused_numbers[2];
  int pe;
  int pes;
  void* unused_maps[2];
};

}  // namespace plugin
