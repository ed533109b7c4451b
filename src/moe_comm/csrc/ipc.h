// GPU memory that the processes of one host share by CUDA IPC, with no NVSHMEM.
#pragma once

#include <cstdint>
#include <string>

namespace moe_comm::ipc {

uintptr_t allocate(size_t bytes);  // Zero if there is no room.
void release(uintptr_t address);   // Only once every other process has closed it.

std::string handle(uintptr_t address);
uintptr_t open(const std::string& handle);
void close(uintptr_t address);

}  // namespace moe_comm::ipc
