#include "launch_plan.h"

#include <algorithm>

#include "driver.h"

namespace moe_comm {
namespace {

constexpr int kMostValues = 192, kMostDescriptors = 4, kMostDims = 5;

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

// Makes a descriptor, and returns the values that follow its own.
const int64_t* encode(CUtensorMap* map, const int64_t* values) {
  static const auto encode_tiled = MOE_COMM_DRIVER(cuTensorMapEncodeTiled);
  static const bool old_driver = [] {
    int version = 0;
    check(MOE_COMM_DRIVER(cuDriverGetVersion)(&version), "cuDriverGetVersion");
    return version <= 13010;
  }();
  constexpr CUtensorMapDataType kTypes[] = {CU_TENSOR_MAP_DATA_TYPE_FLOAT16,
                                            CU_TENSOR_MAP_DATA_TYPE_BFLOAT16,
                                            CU_TENSOR_MAP_DATA_TYPE_UINT8};
  const auto type = kTypes[values[1]];
  const int dims = values[0], element_bytes = type == CU_TENSOR_MAP_DATA_TYPE_UINT8 ? 1 : 2;
  const auto* sizes = reinterpret_cast<const cuuint64_t*>(values + 4);  // Innermost first.
  const cuuint64_t *strides = sizes + dims, *box = strides + dims - 1;
  cuuint32_t narrow_box[kMostDims], steps[kMostDims];
  uint64_t span = 0;
  for (int i = 0; i < dims; ++i) {
    narrow_box[i] = box[i], steps[i] = 1;
    span += std::min<uint64_t>(sizes[i] - 1, 1 << 17) * (i ? strides[i - 1] : element_bytes);
  }
  check(
      encode_tiled(map, type, dims, reinterpret_cast<void*>(values[3]), sizes, strides, narrow_box,
                   steps, CU_TENSOR_MAP_INTERLEAVE_NONE, CUtensorMapSwizzle(values[2]),
                   CU_TENSOR_MAP_L2_PROMOTION_L2_128B, CU_TENSOR_MAP_FLOAT_OOB_FILL_NONE),
      "making a TMA descriptor");
  // Up to CUDA 13.1 the driver sets this bit wrongly below 128 KiB. CUTLASS and Triton clear it
  // too.
  if (old_driver && span + 1 < 1 << 17) map->opaque[1] &= ~(1ull << 21);
  return values + 3 + 3 * dims;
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
  CUtensorMap maps[kMostDescriptors];
  const int64_t* next = values + 6 + values[5];
  for (int i = 0, count = *next++; i < count; ++i) {
    parameters[*next] = &maps[i];
    next = encode(&maps[i], next + 1);
  }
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
