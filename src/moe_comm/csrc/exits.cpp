// PyTorch may have loaded NVSHMEM already, so it is too late to define another `exit` for it. Its
// entry in each library's global offset table is replaced instead.
#include "exits.h"

#include <link.h>
#include <sys/mman.h>
#include <unistd.h>

#include <csetjmp>
#include <cstdlib>
#include <cstring>
#include <stdexcept>
#include <string>

namespace moe_comm {
namespace {

thread_local std::jmp_buf* way_back = nullptr;
bool has_exited = false;

// An exception could not pass NVSHMEM's frames, which take `exit` to throw none.
[[noreturn]] void caught_exit(int status) {
  if (way_back) std::longjmp(*way_back, 1);
  std::exit(status);
}

int redirect_exit(dl_phdr_info* library, size_t, void*) {
  if (!std::strstr(basename(library->dlpi_name), "nvshmem")) return 0;
  const uintptr_t base = library->dlpi_addr, page = sysconf(_SC_PAGESIZE);
  uintptr_t tags[DT_NUM] = {};
  for (int n = 0; n < library->dlpi_phnum; ++n) {
    if (library->dlpi_phdr[n].p_type != PT_DYNAMIC) continue;
    auto* entry = reinterpret_cast<const Elf64_Dyn*>(base + library->dlpi_phdr[n].p_vaddr);
    for (; entry->d_tag != DT_NULL; ++entry) {
      if (entry->d_tag < DT_NUM) tags[entry->d_tag] = entry->d_un.d_val;
    }
  }
  // glibc has added `base` to these addresses.
  const auto* imports = reinterpret_cast<const Elf64_Rela*>(tags[DT_JMPREL]);
  const auto* symbols = reinterpret_cast<const Elf64_Sym*>(tags[DT_SYMTAB]);
  const auto* names = reinterpret_cast<const char*>(tags[DT_STRTAB]);
  for (size_t n = 0; n < tags[DT_PLTRELSZ] / sizeof(Elf64_Rela); ++n) {
    if (std::strcmp(names + symbols[ELF64_R_SYM(imports[n].r_info)].st_name, "exit")) continue;
    const uintptr_t slot = base + imports[n].r_offset;
    if (mprotect(reinterpret_cast<void*>(slot / page * page), page, PROT_READ | PROT_WRITE) == 0) {
      *reinterpret_cast<void (**)(int)>(slot) = caught_exit;
    }
  }
  return 0;
}

}  // namespace

void without_exit(const std::function<void()>& call) {
  if (!has_exited) {
    dl_iterate_phdr(redirect_exit, nullptr);
    std::jmp_buf here;
    const struct Scope {
      ~Scope() { way_back = nullptr; }
    } scope;
    way_back = &here;
    if (setjmp(here) == 0) return call();
    has_exited = true;
  }
  throw std::runtime_error("NVSHMEM met a fault on which it would have ended the process");
}

}  // namespace moe_comm
