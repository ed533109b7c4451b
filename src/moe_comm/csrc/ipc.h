// GPU memory that the processes of one host share through file descriptors, with no NVSHMEM.
//
// The driver counts its descriptors and its mappings, and frees it when the last one goes.
#pragma once

#include <cstddef>
#include <cstdint>

namespace moe_comm::ipc {

size_t page_size(int gpu);  // Sizes are multiples of it. Zero if this GPU cannot share memory so.

int create(int gpu, size_t bytes);  // A file descriptor, or -1 if there is no room.

// Gives `gpu` access to the memory behind a descriptor, which may be closed afterwards.
uintptr_t map(int gpu, int descriptor, size_t bytes);
void unmap(uintptr_t address, size_t bytes);  // Only once no kernel of this process uses it.

}  // namespace moe_comm::ipc
