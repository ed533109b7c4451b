#include "ipc.h"

#include "driver.h"

namespace moe_comm::ipc {
namespace {

constexpr auto kDescriptor = CU_MEM_HANDLE_TYPE_POSIX_FILE_DESCRIPTOR;

CUmemAllocationProp on(int gpu) {
  CUmemAllocationProp properties{};
  properties.type = CU_MEM_ALLOCATION_TYPE_PINNED;
  properties.requestedHandleTypes = kDescriptor;
  properties.location.type = CU_MEM_LOCATION_TYPE_DEVICE;
  properties.location.id = gpu;
  return properties;
}

bool has(int gpu, CUdevice_attribute attribute) {
  int value = 0;
  check(MOE_COMM_DRIVER(cuDeviceGetAttribute)(&value, attribute, gpu), "cuDeviceGetAttribute");
  return value;
}

// A reference to the memory, for as long as it takes to make a descriptor or a mapping.
struct Handle {
  CUmemGenericAllocationHandle value = 0;

  ~Handle() {
    if (value) MOE_COMM_DRIVER(cuMemRelease)(value);
  }
};

}  // namespace

size_t page_size(int gpu) {
  if (!has(gpu, CU_DEVICE_ATTRIBUTE_VIRTUAL_MEMORY_MANAGEMENT_SUPPORTED) ||
      !has(gpu, CU_DEVICE_ATTRIBUTE_HANDLE_TYPE_POSIX_FILE_DESCRIPTOR_SUPPORTED)) {
    return 0;
  }
  const CUmemAllocationProp properties = on(gpu);
  size_t bytes;
  check(MOE_COMM_DRIVER(cuMemGetAllocationGranularity)(&bytes, &properties,
                                                       CU_MEM_ALLOC_GRANULARITY_RECOMMENDED),
        "cuMemGetAllocationGranularity");
  return bytes;
}

int create(int gpu, size_t bytes) {
  const CUmemAllocationProp properties = on(gpu);
  Handle handle;
  const CUresult result = MOE_COMM_DRIVER(cuMemCreate)(&handle.value, bytes, &properties, 0);
  if (result == CUDA_ERROR_OUT_OF_MEMORY) return -1;
  check(result, "cuMemCreate");
  int descriptor;
  check(MOE_COMM_DRIVER(cuMemExportToShareableHandle)(&descriptor, handle.value, kDescriptor, 0),
        "cuMemExportToShareableHandle");
  return descriptor;
}

uintptr_t map(int gpu, int descriptor, size_t bytes) {
  Handle handle;
  check(MOE_COMM_DRIVER(cuMemImportFromShareableHandle)(
            &handle.value, reinterpret_cast<void*>(intptr_t{descriptor}), kDescriptor),
        "cuMemImportFromShareableHandle");
  CUdeviceptr address;
  check(MOE_COMM_DRIVER(cuMemAddressReserve)(&address, bytes, 0, 0, 0), "cuMemAddressReserve");
  CUresult result = MOE_COMM_DRIVER(cuMemMap)(address, bytes, 0, handle.value, 0);
  if (result == CUDA_SUCCESS) {
    const CUmemAccessDesc access{on(gpu).location, CU_MEM_ACCESS_FLAGS_PROT_READWRITE};
    result = MOE_COMM_DRIVER(cuMemSetAccess)(address, bytes, &access, 1);
    if (result != CUDA_SUCCESS) MOE_COMM_DRIVER(cuMemUnmap)(address, bytes);
  }
  if (result != CUDA_SUCCESS) MOE_COMM_DRIVER(cuMemAddressFree)(address, bytes);
  check(result, "mapping a heap");
  return address;
}

void unmap(uintptr_t address, size_t bytes) {
  check(MOE_COMM_DRIVER(cuMemUnmap)(address, bytes), "cuMemUnmap");
  check(MOE_COMM_DRIVER(cuMemAddressFree)(address, bytes), "cuMemAddressFree");
}

}  // namespace moe_comm::ipc
