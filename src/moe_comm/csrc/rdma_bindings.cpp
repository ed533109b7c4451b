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
          f.address("failed_at"),
          f.address("blocks_done"),
          f.address("puts"),
          f.reports(),
          {make_link({dispatch}), make_link({meeting}), make_link({combine})}};
}

// The values are whether to post, the link, the tag, and for a post its other three arguments.
void launch_link(const Network& network, const int64_t* v, cudaStream_t stream) {
  if (v[0]) return post(network, v[1], v[2], Address{v[3]}, Address{v[4]}, v[5], stream);
  collect(network, v[1], v[2], stream);
}

}  // namespace

PYBIND11_MODULE(MOE_COMM_MODULE, m) {
  m.attr("arch") = MOE_COMM_ARCH;
  m.def("attach", attach);
  launchable<Network, 6, launch_link>(m, "Network").def(py::init(&make_network));
}

}  // namespace moe_comm
