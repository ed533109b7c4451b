#include "ipc.h"

#include <cstring>

#include "check.h"

namespace moe_comm::ipc {

uintptr_t allocate(size_t bytes) {
  void* address;
  const cudaError_t error = cudaMalloc(&address, bytes);
  cudaGetLastError();  // Or a later launch would report it.
  if (error == cudaErrorMemoryAllocation) return 0;
  check(error, "allocating a heap");
  return reinterpret_cast<uintptr_t>(address);
}

void release(uintptr_t address) {
  check(cudaFree(reinterpret_cast<void*>(address)), "freeing a heap");
}

std::string handle(uintptr_t address) {
  cudaIpcMemHandle_t made;
  check(cudaIpcGetMemHandle(&made, reinterpret_cast<void*>(address)), "cudaIpcGetMemHandle");
  return {reinterpret_cast<const char*>(&made), sizeof made};
}

uintptr_t open(const std::string& handle) {
  cudaIpcMemHandle_t given;
  if (handle.size() != sizeof given) throw std::invalid_argument("an IPC handle has 64 bytes");
  std::memcpy(&given, handle.data(), sizeof given);
  void* address;
  const cudaError_t error = cudaIpcOpenMemHandle(&address, given, cudaIpcMemLazyEnablePeerAccess);
  cudaGetLastError();
  check(error, "cudaIpcOpenMemHandle");
  return reinterpret_cast<uintptr_t>(address);
}

void close(uintptr_t address) {
  check(cudaIpcCloseMemHandle(reinterpret_cast<void*>(address)), "cudaIpcCloseMemHandle");
}

}  // namespace moe_comm::ipc
