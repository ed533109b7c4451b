// What Python passes to the bindings: addresses and stream handles as integers, alone or by name.
#pragma once

#include <pybind11/pybind11.h>

#include "signals.h"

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
    return {address("report_overrun"), address("report_timeout"), address("report_silent")};
  }
};

}  // namespace moe_comm
