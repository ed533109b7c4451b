// The Python module. It takes addresses and stream handles as integers, and does not link PyTorch.
#include <cstring>

#include "fields.h"
#include "nvlink.h"
#include "runtime.h"
#include "signals.h"
#include "tape.h"

namespace py = pybind11;

namespace moe_comm {
namespace {

constexpr int kSide = 13;  // The fields of two planes and then the three maps.

Side make_side(const int64_t* v) {
  const auto plane = [&](int i) {
    return Plane{Address{v[i]}, v[i + 1], v[i + 2], v[i + 3], int(v[i + 4])};
  };
  return {plane(0), plane(5), Address{v[10]}, Address{v[11]}, Address{v[12]}};
}

// The values are the fields of `Move`, `Sum` or `Step`, in order. A float comes as its bits.
void launch_move(const Mover& mover, const int64_t* values, cudaStream_t stream) {
  const int64_t* v = values + 2 * kSide;
  mover.move({make_side(values), make_side(values + kSide), int(v[0]), int(v[1]), int(v[2]),
              int(v[3]), int(v[4]), Address{v[5]}, Address{v[6]}, int(v[7])},
             stream);
}

void launch_sum(const Adder& adder, const int64_t* values, cudaStream_t stream) {
  const int64_t* v = values + 2 * kSide;
  float scale;
  std::memcpy(&scale, v + 10, sizeof scale);
  adder.add(
      {make_side(values), make_side(values + kSide), Address{v[0]}, Address{v[1]}, Address{v[2]},
       Address{v[3]}, Address{v[4]}, Address{v[5]}, int(v[6]), int(v[7]), int(v[8]), int(v[9]),
       scale, Plane{Address{v[11]}, v[12]}, int(v[13]), unsigned(v[14])},
      stream);
}

void launch_step(const Signals& signals, const int64_t* v, cudaStream_t stream) {
  take_step(signals, {int(v[0]), int(v[1]), int(v[2]), int(v[3]), int(v[4])}, stream);
}

Channel make_channel(const Fields& f) {
  return {f.number("first_line"), f.number("bank_lines"),   int(f.number("banks")),
          f.address("arrived"),   f.address("dropped"),     f.address("sent"),
          f.address("received"),  f.address("write_table"), f.address("read_table"),
          f.address("waited")};
}

Signals make_signals(py::dict common, py::dict dispatch, py::dict combine) {
  prepare_signals();
  const Fields f{common};
  return {int(f.number("rank")),
          int(f.number("ranks")),
          f.number("chained") != 0,
          int(f.number("window")),
          f.number("timeout_ns"),
          f.number("zeros_line"),
          f.address("peer_lines"),
          f.address("released"),
          f.address("routed"),
          f.address("published"),
          f.address("silent"),
          f.address("failed_at"),
          f.reports(),
          {make_channel({dispatch}), make_channel({combine})}};
}

}  // namespace

PYBIND11_MODULE(MOE_COMM_MODULE, m) {
  using Blocks = py::call_guard<py::gil_scoped_release>;
  m.attr("arch") = MOE_COMM_ARCH;
  m.def("built_version", built_version);
  m.def("loaded_version", loaded_version);
  m.def("world", world);
  m.def("unique_id", [] { return py::bytes(unique_id()); });
  m.def("start", start, Blocks());
  m.def("allocate", allocate, Blocks());
  m.def("release", release, Blocks());
  m.def("peer_address", peer_address);

  launchable<Signals, 5, launch_step>(m, "Signals").def(py::init(&make_signals));
  launchable<Mover, 2 * kSide + 8, launch_move>(m, "Mover").def(py::init<int, bool, bool>());
  launchable<Adder, 2 * kSide + 15, launch_sum>(m, "Adder").def(py::init<int, bool>());
  m.attr("kernel_entry") = std::pair{reinterpret_cast<int64_t>(launch_loaded), 0};
  py::class_<Tape>(m, "Tape", py::module_local())
      .def(py::init())
      .def("add",
           [](Tape& tape, std::pair<int64_t, int64_t> entry, std::vector<int64_t> values,
              Tape::Patches patches) {
             tape.add(reinterpret_cast<Launcher>(entry.first), Address{entry.second},
                      std::move(values), std::move(patches));
           })
      .def("play", [](const Tape& tape, const std::vector<int64_t>& bases, int64_t stream) {
        tape.play(bases, Address{stream});
      });
}

}  // namespace moe_comm
