// The Python module for several nodes. It alone links NVSHMEM's device library.
#include "fields.h"
#include "rdma.h"

namespace py = pybind11;

namespace moe_comm {
namespace {

RdmaChannel make_channel(const Fields& f) {
  return {f["bank_lines"],  f["banks"],      f["slot_lines"], f["timeout_ns"], f["arrived"],
          f["passed"],      f["sent"],       f["received"],   f["first_read"], f["first_written"],
          f["write_table"], f["read_table"], f["waited"]};
}

Network make_network(py::dict common, py::dict dispatch, py::dict node_barrier, py::dict combine) {
  const Fields f{common};
  const RdmaChannel out = make_channel({dispatch}), node = make_channel({node_barrier});
  const RdmaChannel back = make_channel({combine});
  return {f["nodes"],      f["node_size"],   f["local_rank"],  f["sms"],       f["use_pdl"],
          f["window"],     f["zeros_line"],  f["heap"],        f["ranks"],     f["pes"],
          f["peer_lines"], f["skipped"],     f["failed_rank"], f["failed_at"], f["blocks_done"],
          f["puts"],       f["rewriters"],   f["front_room"],  f["rewrites"],  f["rewritten"],
          f.reports(),     {out, node, back}};
}

}  // namespace

PYBIND11_MODULE(MOE_COMM_MODULE, m) {
  m.attr("arch") = MOE_COMM_ARCH;
  m.def("attach", attach);
  m.def("puts_from_gpu", puts_from_gpu);
  launchable<Network, RdmaStep, 12>(m, "Network").def(py::init(&make_network));
}

}  // namespace moe_comm
