// Preloaded, this puts a process on the host that MOE_COMM_TEST_HOST names.
//
// NVSHMEM maps no memory of a rank with another host name. It gives its shared memory fixed names,
// which here get the host's as a suffix.
#include <dlfcn.h>
#include <sys/mman.h>
#include <unistd.h>

#include <cstdio>
#include <cstdlib>
#include <string>

namespace {

const char* host() { return getenv("MOE_COMM_TEST_HOST"); }

template <class Function>
Function* from_libc(Function*, const char* name) {
  return reinterpret_cast<Function*>(dlsym(RTLD_NEXT, name));
}

std::string on_host(const std::string& name) {
  const bool is_nvshmems = name == "sysmem_symm_heap" || name.rfind("mps_shm_", 0) == 0;
  return host() && is_nvshmems ? name + "." + host() : name;
}

}  // namespace

extern "C" int gethostname(char* name, size_t room) noexcept {
  if (!host()) return from_libc(gethostname, "gethostname")(name, room);
  snprintf(name, room, "%s", host());
  return 0;
}

extern "C" int shm_open(const char* name, int flags, mode_t mode) {
  return from_libc(shm_open, "shm_open")(on_host(name).c_str(), flags, mode);
}

extern "C" int shm_unlink(const char* name) {
  return from_libc(shm_unlink, "shm_unlink")(on_host(name).c_str());
}
