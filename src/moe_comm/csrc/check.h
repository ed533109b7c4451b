// CUDA errors become exceptions, which pybind11 raises as RuntimeError.
#pragma once

#include <cuda_runtime.h>

#include <stdexcept>
#include <string>

namespace moe_comm {

inline void check(cudaError_t error, const char* doing) {
  if (error != cudaSuccess) {
    throw std::runtime_error(std::string(doing) + " failed: " + cudaGetErrorString(error));
  }
}

}  // namespace moe_comm
