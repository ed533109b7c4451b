#include <nvshmem_host.h>

#include <cstring>

#include "check.h"
#include "exits.h"
#include "runtime.h"

namespace moe_comm {
namespace {

template <typename Call>
void check_nvshmem(const char* doing, Call call) {
  int status;
  without_exit([&] { status = call(); });
  if (status != 0) {
    throw std::runtime_error(std::string(doing) + " failed with status " + std::to_string(status));
  }
}

// These calls come on threads of their own.
void bind_context() { check(cudaFree(nullptr), "making the CUDA context current"); }

}  // namespace

Version built_version() {
  return {NVSHMEM_VENDOR_MAJOR_VERSION, NVSHMEM_VENDOR_MINOR_VERSION, NVSHMEM_VENDOR_PATCH_VERSION};
}

Version loaded_version() {
  int major, minor, patch;
  nvshmemx_vendor_get_version_info(&major, &minor, &patch);
  return {major, minor, patch};
}

std::optional<std::tuple<int, int>> world() {
  if (nvshmemx_init_status() < NVSHMEM_STATUS_IS_INITIALIZED) return std::nullopt;
  return std::tuple{nvshmem_my_pe(), nvshmem_n_pes()};
}

std::string unique_id() {
  nvshmemx_uniqueid_t id = NVSHMEMX_UNIQUEID_INITIALIZER;
  check_nvshmem("nvshmemx_get_uniqueid", [&] { return nvshmemx_get_uniqueid(&id); });
  return {reinterpret_cast<const char*>(&id), sizeof(id)};
}

void start(const std::string& bytes, int rank, int ranks) {
  nvshmemx_uniqueid_t id;
  if (bytes.size() != sizeof(id)) throw std::invalid_argument("a unique id has 128 bytes");
  std::memcpy(&id, bytes.data(), sizeof(id));
  bind_context();
  nvshmemx_init_attr_t attributes = NVSHMEMX_INIT_ATTR_INITIALIZER;
  check_nvshmem("nvshmemx_set_attr_uniqueid_args",
                [&] { return nvshmemx_set_attr_uniqueid_args(rank, ranks, &id, &attributes); });
  // Unlike nvshmemx_init_attr, this returns its errors. Success does not mean that the device is
  // set up, so the caller checks world().
  check_nvshmem("nvshmemx_hostlib_init_attr", [&] {
    return nvshmemx_hostlib_init_attr(NVSHMEMX_INIT_WITH_UNIQUEID, &attributes);
  });
}

uintptr_t allocate(size_t bytes) {
  constexpr size_t kAlignment = 512;
  bind_context();
  void* address;
  without_exit([&] { address = nvshmem_align(kAlignment, bytes); });
  return reinterpret_cast<uintptr_t>(address);
}

void release(uintptr_t address) {
  bind_context();
  without_exit([&] { nvshmem_free(reinterpret_cast<void*>(address)); });
}

uintptr_t peer_address(uintptr_t address, int pe) {
  return reinterpret_cast<uintptr_t>(nvshmem_ptr(reinterpret_cast<void*>(address), pe));
}

}  // namespace moe_comm
