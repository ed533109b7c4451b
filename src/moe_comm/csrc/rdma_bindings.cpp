// The Python module for several nodes. It alone links NVSHMEM's device library.
#include "fields.h"
#include "rdma.h"

namespace py = pybind11;

namespace moe_comm {
namespace {

Link make_link(const Fields& f) {
  return {f.number("bank_lines"),   int(f.number("banks")),  f.number("slot_lines"),
          f.number("timeout_ns"),   f.address("arrived"),    f.address("passed"),
          f.address("sent"),        f.address("received"),   f.address("first_table"),
          f.address("write_table"), f.address("read_table"), f.address("waited")};
}

Network make_network(py::dict common, py::dict dispatch, py::dict meeting, py::dict combine) {
  const Fields f{common};
  return {int(f.number("nodes")),
          int(f.number("seats")),
          int(f.number("seat")),
          int(f.number("sms")),
          f.number("chained") != 0,
          int(f.number("window")),
          f.number("zeros_line"),
          f.address("heap"),
          f.address("ranks"),
          f.address("mate_lines"),
          f.address("skipped"),
          f.address("culprit"),
          f.address("blocks_done"),
          f.address("puts"),
          f.reports(),
          {make_link({dispatch}), make_link({meeting}), make_link({combine})}};
}

}  // namespace

PYBIND11_MODULE(MOE_COMM_MODULE, m) {
  m.def("attach", attach);
  py::class_<Network>(m, "Network", py::module_local())
      .def(py::init(&make_network))
      .def("post",
           [](const Network& network, int link, int64_t counts, int64_t leads, int row_bytes,
              int64_t stream) {
             post(network, link, Address{counts}, Address{leads}, row_bytes, Address{stream});
           })
      .def("collect", [](const Network& network, int link, int64_t stream) {
        collect(network, link, Address{stream});
      });
}

}  // namespace moe_comm
