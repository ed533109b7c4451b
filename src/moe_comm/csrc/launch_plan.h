// Plays a launch plan: a list of launches whose arguments are worked out from a call's tensors and
// sizes, with no Python in between (runtime/launch_plan.py).
#pragma once

#include <cuda_runtime.h>
#include <pybind11/pybind11.h>

#include <cstdint>
#include <tuple>
#include <vector>

namespace moe_comm {

// Every kind of launch has this form. `values` are its arguments.
using Launcher = void (*)(const void* self, const int64_t* values, cudaStream_t stream);
using Entry = std::pair<int64_t, int64_t>;  // The addresses of a `Launcher` and of its `self`.

// Launches a kernel that Triton has loaded. The values are its handle, its blocks, threads and
// shared bytes, whether it uses PDL, the number of its parameters, and those. Then come the number
// of its TMA descriptors, and for each the parameter that it is and `Descriptor.encoding`.
void launch_triton(const void*, const int64_t* values, cudaStream_t stream);

// Each value that a launch takes is in a register. The vectors are the members of an aggregate.
struct LaunchPlan {
  enum Read { kValue, kDataPtr, kStride };
  enum Operation { kAdd, kSubtract, kMultiply, kDivide, kMin, kMax };

  std::vector<int64_t> constants;  // What every register holds at first.
  // A register, a `Read`, the attribute of the call's arguments, and the dimension of a stride.
  std::vector<std::tuple<int, int, pybind11::str, pybind11::int_>> reads;
  std::vector<std::tuple<int, int, int, int>> operations;  // A register, an `Operation`, two more.
  std::vector<std::pair<Entry, std::vector<int>>> steps;   // Each launch, and its registers.

  void play(pybind11::handle args, int64_t stream) const;
};

}  // namespace moe_comm
