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
void launch(void (*kernel)(Parameters...), dim3 blocks, int threads, int shared_bytes, bool use_pdl,
            cudaStream_t stream, const Arguments&... arguments) {
  cudaLaunchAttribute pdl{cudaLaunchAttributeProgrammaticStreamSerialization};
  pdl.val.programmaticStreamSerializationAllowed = 1;
  const cudaLaunchConfig_t config{blocks, dim3(threads), size_t(shared_bytes),
                                  stream, &pdl,          use_pdl};
  check(cudaLaunchKernelEx(&config, kernel, arguments...), "launching a kernel");
}

}  // namespace moe_comm
