// The CUDA driver is not linked, so that the module loads where there is none.
#pragma once

#include <cuda.h>
#include <dlfcn.h>

#include "check.h"

namespace moe_comm {

inline void* driver_symbol(const char* name) {
  void* driver = dlopen("libcuda.so.1", RTLD_LAZY);
  void* symbol = driver ? dlsym(driver, name) : nullptr;
  if (!symbol) throw std::runtime_error(std::string("the CUDA driver has no ") + name);
  return symbol;
}

#define MOE_COMM_DRIVER(name) reinterpret_cast<decltype(&name)>(::moe_comm::driver_symbol(#name))

inline void check(CUresult result, const char* doing) {
  if (result == CUDA_SUCCESS) return;
  const char* text = "an unknown error";
  MOE_COMM_DRIVER(cuGetErrorString)(result, &text);
  throw std::runtime_error(std::string(doing) + " failed: " + (text ? text : "an unknown error"));
}

}  // namespace moe_comm
