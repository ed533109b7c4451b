// The Python module. It takes addresses and stream handles as integers, and does not link PyTorch.
#include <pybind11/stl.h>

#include <array>

#include "fields.h"
#include "nvlink.h"
#include "runtime.h"
#include "signals.h"

namespace py = pybind11;

namespace moe_comm {
namespace {

// The fields of two planes and then the three maps, in the order of `Side`.
using SideFields = std::array<int64_t, 13>;

Side make_side(const SideFields& f) {
  const auto plane = [&](int i) {
    return Plane{Address{f[i]}, f[i + 1], f[i + 2], f[i + 3], int(f[i + 4])};
  };
  return {plane(0), plane(5), Address{f[10]}, Address{f[11]}, Address{f[12]}};
}

void move_rows(const Mover& mover, const SideFields& src, const SideFields& dst, int row_bytes,
               int scale_count, int scale_bytes, int fan, int most, int64_t bounds, int64_t zeros,
               int64_t stream) {
  mover.move({make_side(src), make_side(dst), row_bytes, scale_count, scale_bytes, fan, most,
              Address{bounds}, Address{zeros}},
             Address{stream});
}

Channel make_channel(const Fields& f) {
  return {f.number("first_line"),   f.number("bank_lines"),  int(f.number("banks")),
          f.address("arrived"),     f.address("sent"),       f.address("received"),
          f.address("write_table"), f.address("read_table"), f.address("waited")};
}

Signals make_signals(py::dict common, py::dict dispatch, py::dict combine) {
  prepare_signals();
  const Fields f{common};
  return {int(f.number("rank")),
          int(f.number("ranks")),
          f.number("chained") != 0,
          int(f.number("window")),
          uint64_t(f.number("timeout_ns")),
          f.number("zeros_line"),
          f.address("peer_lines"),
          f.address("released"),
          f.address("routed"),
          f.address("published"),
          f.address("silent"),
          f.reports(),
          {make_channel({dispatch}), make_channel({combine})}};
}

}  // namespace

PYBIND11_MODULE(MOE_COMM_MODULE, m) {
  using Blocks = py::call_guard<py::gil_scoped_release>;
  m.def("built_version", built_version);
  m.def("loaded_version", loaded_version);
  m.def("world", world);
  m.def("unique_id", [] { return py::bytes(unique_id()); });
  m.def("start", start, Blocks());
  m.def("allocate", allocate, Blocks());
  m.def("release", release, Blocks());
  m.def("peer_address", peer_address);

  py::class_<Signals>(m, "Signals", py::module_local())
      .def(py::init(&make_signals))
      .def("step", [](const Signals& signals, int signal, int gate, int wait, int64_t stream) {
        step(signals, signal, gate, wait, Address{stream});
      });
  py::class_<Mover>(m, "Mover", py::module_local())
      .def(py::init<int, bool, bool>())
      .def("move", move_rows);
}

}  // namespace moe_comm
