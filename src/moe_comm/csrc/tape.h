// A list of launches that can be made again on other tensors, with no Python in between (tape.py).
#pragma once

#include <cuda_runtime.h>

#include <cstdint>
#include <utility>
#include <vector>

namespace moe_comm {

// Every kind of launch has this form. `values` are its arguments.
using Launcher = void (*)(const void* self, const int64_t* values, cudaStream_t stream);

// Launches a kernel that Triton has loaded. The values are its handle, its blocks, threads and
// shared bytes, whether it is chained, the number of its parameters, and those.
void launch_loaded(const void*, const int64_t* values, cudaStream_t stream);

class Tape {
 public:
  using Patches = std::vector<std::pair<int, int>>;  // A value, and the tensor that it points into.

  void add(Launcher launcher, const void* self, std::vector<int64_t> values, Patches patches);

  // `bases` are the addresses of the tensors, or other numbers that differ between calls.
  void play(const std::vector<int64_t>& bases, cudaStream_t stream) const;

 private:
  struct Step {
    Launcher launcher;
    const void* self;
    std::vector<int64_t> values;
    Patches patches;
  };
  std::vector<Step> steps_;
};

}  // namespace moe_comm
