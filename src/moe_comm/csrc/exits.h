// NVSHMEM answers many faults by calling `exit`. This turns those calls into exceptions.
#pragma once

#include <functional>

namespace moe_comm {

// Throws if a library of NVSHMEM's that is loaded by now calls `exit` on this thread. NVSHMEM is
// then in no state to go on, so every later call throws too. Other threads still exit.
void without_exit(const std::function<void()>& call);

}  // namespace moe_comm
