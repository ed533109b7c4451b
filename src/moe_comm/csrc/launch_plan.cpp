#include "launch_plan.h"

#include <algorithm>

#include "driver.h"

namespace moe_comm {
namespace {

constexpr int kMostValues = 96;

// Unlike the runtime, the driver does not give a new thread a context.
bool bind_context() {
  int device;
  check(cudaGetDevice(&device), "cudaGetDevice");
  check(cudaSetDevice(device), "cudaSetDevice");
  return true;
}

int64_t read(pybind11::handle value, int kind, pybind11::handle dimension) {
  // Never freed, since the interpreter may be gone by then.
  static const pybind11::handle data_ptr = PyUnicode_InternFromString("data_ptr");
  static const pybind11::handle stride = PyUnicode_InternFromString("stride");
  if (kind == LaunchPlan::kValue) return value.cast<int64_t>();
  PyObject* result = kind == LaunchPlan::kDataPtr
                         ? PyObject_CallMethodNoArgs(value.ptr(), data_ptr.ptr())
                         : PyObject_CallMethodOneArg(value.ptr(), stride.ptr(), dimension.ptr());
  if (!result) throw pybind11::error_already_set();
  return pybind11::reinterpret_steal<pybind11::object>(result).cast<int64_t>();
}

int64_t apply(int operation, int64_t left, int64_t right) {
  if (operation == LaunchPlan::kAdd) return left + right;
  if (operation == LaunchPlan::kSubtract) return left - right;
  if (operation == LaunchPlan::kMultiply) return left * right;
  if (operation == LaunchPlan::kDivide) return left / right;
  return operation == LaunchPlan::kMin ? std::min(left, right) : std::max(left, right);
}

}  // namespace

void launch_triton(const void*, const int64_t* values, cudaStream_t stream) {
  static const auto launch = MOE_COMM_DRIVER(cuLaunchKernelEx);
  [[maybe_unused]] thread_local const bool bound = bind_context();
  if (values[1] == 0) return;
  CUlaunchAttribute pdl{CU_LAUNCH_ATTRIBUTE_PROGRAMMATIC_STREAM_SERIALIZATION};
  pdl.value.programmaticStreamSerializationAllowed = 1;
  const auto field = [&](int i) { return unsigned(values[i]); };
  const CUlaunchConfig config{field(1), 1, 1, field(2), 1, 1, field(3), stream, &pdl, field(4)};
  // A 32-bit parameter reads the low half of its value.
  void* parameters[kMostValues];
  for (int i = 0; i < values[5]; ++i) parameters[i] = const_cast<int64_t*>(values + 6 + i);
  if (const int error = launch(&config, reinterpret_cast<CUfunction>(values[0]), parameters, {})) {
    throw std::runtime_error("launching a kernel failed with status " + std::to_string(error));
  }
}

void LaunchPlan::play(pybind11::handle args, int64_t stream) const {
  std::vector<int64_t> registers = constants;
  for (const auto& [to, kind, name, dimension] : reads) {
    registers[to] = read(pybind11::getattr(args, name), kind, dimension);
  }
  for (const auto& [to, operation, left, right] : operations) {
    registers[to] = apply(operation, registers[left], registers[right]);
  }
  int64_t values[kMostValues];
  for (const auto& [entry, sources] : steps) {
    if (sources.size() > kMostValues) throw std::length_error("a launch has too many arguments");
    for (size_t i = 0; i < sources.size(); ++i) values[i] = registers[sources[i]];
    reinterpret_cast<Launcher>(entry.first)(reinterpret_cast<const void*>(entry.second), values,
                                            reinterpret_cast<cudaStream_t>(stream));
  }
}

}  // namespace moe_comm
