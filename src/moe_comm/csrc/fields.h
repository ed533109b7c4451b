// What Python passes to the bindings: addresses and stream handles as integers, alone or by name.
#pragma once

#include <pybind11/pybind11.h>
#include <pybind11/stl.h>

#include <array>

#include "signals.h"
#include "tape.h"

namespace moe_comm {

// An integer that converts to whichever pointer it initialises.
struct Address {
  int64_t value;

  template <typename T>
  operator T*() const {
    return reinterpret_cast<T*>(value);
  }
};

struct Fields {
  pybind11::dict values;

  int64_t number(const char* name) const { return values[name].cast<int64_t>(); }
  Address address(const char* name) const { return {number(name)}; }
  Reports reports() const {
    return {address("report_abandon"), address("report_overrun"), address("report_mismatch"),
            address("report_timeout"), address("report_silent")};
  }
};

// Binds a class with `launch`, which takes N values, and `entry`, by which a `Tape` does the same.
template <typename T, size_t N, void (*Launch)(const T&, const int64_t*, cudaStream_t)>
pybind11::class_<T> launchable(pybind11::module_& module, const char* name) {
  const Launcher launcher = [](const void* self, const int64_t* values, cudaStream_t stream) {
    Launch(*static_cast<const T*>(self), values, stream);
  };
  return pybind11::class_<T>(module, name, pybind11::module_local())
      .def("launch", [](const T& self, const std::array<int64_t, N>& values,
                        int64_t stream) { Launch(self, values.data(), Address{stream}); })
      .def_property_readonly("entry", [=](const T& self) {
        return std::pair{reinterpret_cast<int64_t>(launcher), reinterpret_cast<int64_t>(&self)};
      });
}

}  // namespace moe_comm
