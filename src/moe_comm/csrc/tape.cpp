#include "tape.h"

#include <cuda.h>
#include <dlfcn.h>

#include <algorithm>

#include "check.h"

namespace moe_comm {
namespace {

constexpr int kMostValues = 96;

// The driver is not linked, so that the module loads where there is none.
decltype(&cuLaunchKernelEx) find_launch() {
  void* driver = dlopen("libcuda.so.1", RTLD_LAZY);
  void* symbol = driver ? dlsym(driver, "cuLaunchKernelEx") : nullptr;
  if (!symbol) throw std::runtime_error("the CUDA driver has no cuLaunchKernelEx");
  return reinterpret_cast<decltype(&cuLaunchKernelEx)>(symbol);
}

// Unlike the runtime, the driver does not give a new thread a context.
bool bind_context() {
  int device;
  check(cudaGetDevice(&device), "cudaGetDevice");
  check(cudaSetDevice(device), "cudaSetDevice");
  return true;
}

}  // namespace

void launch_loaded(const void*, const int64_t* values, cudaStream_t stream) {
  static const auto launch = find_launch();
  [[maybe_unused]] thread_local const bool bound = bind_context();
  CUlaunchAttribute chain{CU_LAUNCH_ATTRIBUTE_PROGRAMMATIC_STREAM_SERIALIZATION};
  chain.value.programmaticStreamSerializationAllowed = 1;
  const auto field = [&](int i) { return unsigned(values[i]); };
  const CUlaunchConfig config{field(1), 1, 1, field(2), 1, 1, field(3), stream, &chain, field(4)};
  // A 32-bit parameter reads the low half of its value.
  void* parameters[kMostValues];
  for (int i = 0; i < values[5]; ++i) parameters[i] = const_cast<int64_t*>(values + 6 + i);
  if (const int error = launch(&config, reinterpret_cast<CUfunction>(values[0]), parameters, {})) {
    throw std::runtime_error("launching a kernel failed with status " + std::to_string(error));
  }
}

void Tape::add(Launcher launcher, const void* self, std::vector<int64_t> values, Patches patches) {
  if (values.size() > kMostValues) throw std::invalid_argument("a launch has too many arguments");
  steps_.push_back({launcher, self, std::move(values), std::move(patches)});
}

void Tape::play(const std::vector<int64_t>& bases, cudaStream_t stream) const {
  int64_t values[kMostValues];
  for (const Step& step : steps_) {
    std::copy(step.values.begin(), step.values.end(), values);
    for (const auto& [value, tensor] : step.patches) values[value] += bases.at(tensor);
    step.launcher(step.self, values, stream);
  }
}

}  // namespace moe_comm
