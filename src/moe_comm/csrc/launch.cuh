#pragma once

#include "check.h"

namespace moe_comm {

// Loads a kernel now, so that a graph capture does not have to.
template <typename Kernel>
cudaFuncAttributes load(Kernel kernel) {
  cudaFuncAttributes attributes;
  check(cudaFuncGetAttributes(&attributes, kernel), "loading the kernels");
  return attributes;
}

template <typename... Parameters, typename... Arguments>
void launch_with(const cudaLaunchAttribute* attribute, void (*kernel)(Parameters...), dim3 blocks,
                 int threads, int shared_bytes, cudaStream_t stream,
                 const Arguments&... arguments) {
  const cudaLaunchConfig_t config{blocks,
                                  dim3(threads),
                                  size_t(shared_bytes),
                                  stream,
                                  const_cast<cudaLaunchAttribute*>(attribute),
                                  attribute != nullptr};
  check(cudaLaunchKernelEx(&config, kernel, arguments...), "launching a kernel");
}

template <typename Kernel, typename... Arguments>
void launch(Kernel kernel, dim3 blocks, int threads, int shared_bytes, bool use_pdl,
            cudaStream_t stream, const Arguments&... arguments) {
  cudaLaunchAttribute pdl{cudaLaunchAttributeProgrammaticStreamSerialization};
  pdl.val.programmaticStreamSerializationAllowed = 1;
  launch_with(use_pdl ? &pdl : nullptr, kernel, blocks, threads, shared_bytes, stream,
              arguments...);
}

}  // namespace moe_comm
