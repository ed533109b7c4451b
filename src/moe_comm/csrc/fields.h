// What Python passes to the bindings: addresses and stream handles as integers, alone or by name.
#pragma once

#include <pybind11/pybind11.h>
#include <pybind11/stl.h>

#include <array>
#include <cstring>
#include <type_traits>

#include "launch_plan.h"
#include "signals.h"

namespace moe_comm {

// An integer that converts to whichever pointer or number it initialises. A float is its low bits.
struct Value {
  int64_t bits;

  template <typename T, typename = std::enable_if_t<std::is_scalar_v<T>>>
  operator T() const {
    T value;
    std::memcpy(&value, &bits, sizeof value);
    return value;
  }
};

struct Fields {
  pybind11::dict values;

  Value operator[](const char* name) const { return {values[name].cast<int64_t>()}; }
  Reports reports() const {
    const Fields& f = *this;
    return {f["report_abandon"], f["report_overrun"], f["report_mismatch"],
            f["report_timeout"], f["report_silent"],  f["report_overflowed"]};
  }
};

// Fills a struct's members in order, those of nested structs included.
template <typename Job, size_t... I>
Job unflatten(const int64_t* values, std::index_sequence<I...>) {
  return Job{Value{values[I]}...};
}

// Binds a class with `launch`, which takes the N members of a `Job`, and with `entry`, by which a
// launch plan does the same.
template <typename T, typename Job, size_t N>
pybind11::class_<T> launchable(pybind11::module_& module, const char* name) {
  const Launcher launcher = [](const void* self, const int64_t* values, cudaStream_t stream) {
    static_cast<const T*>(self)->run(unflatten<Job>(values, std::make_index_sequence<N>()), stream);
  };
  return pybind11::class_<T>(module, name, pybind11::module_local())
      .def("launch", [=](const T& self, const std::array<int64_t, N>& values,
                         int64_t stream) { launcher(&self, values.data(), Value{stream}); })
      .def_property_readonly("entry", [=](const T& self) {
        return Entry{reinterpret_cast<int64_t>(launcher), reinterpret_cast<int64_t>(&self)};
      });
}

}  // namespace moe_comm
