// NVSHMEM's host library: start-up and the symmetric heap.
#pragma once

#include <cstdint>
#include <optional>
#include <string>
#include <tuple>

namespace moe_comm {

using Version = std::tuple<int, int, int>;

Version built_version();
Version loaded_version();

// This process's PE and the number of PEs, once NVSHMEM is up, whoever started it.
std::optional<std::tuple<int, int>> world();

std::string unique_id();

// These three are collective over the world.
void start(const std::string& id, int rank, int ranks);
uintptr_t allocate(size_t bytes);  // Zero if there is no room.
void release(uintptr_t address);

// Where `pe`'s copy of `address` is mapped in this process; zero if it is not.
uintptr_t peer_address(uintptr_t address, int pe);

}  // namespace moe_comm
