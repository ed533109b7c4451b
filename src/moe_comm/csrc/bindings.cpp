// The Python module. It takes addresses and stream handles as integers, and does not link PyTorch.
#include <unistd.h>

#include "chain.h"
#include "check.h"
#include "copy.h"
#include "decode.h"
#include "fields.h"
#include "gemm_signals.h"
#include "ipc.h"
#include "launch_plan.h"
#include "runtime.h"
#include "signals.h"

namespace py = pybind11;

namespace moe_comm {
namespace {

Channel make_channel(const Fields& f) {
  return {f["first_line"], f["bank_lines"], f["banks"],    f["arrived"],
          f["dropped"],    f["sent"],       f["received"], f["write_table"],
          f["read_table"], f["waited"],     f["outcome"],  f["blocks_done"]};
}

Signals make_signals(py::dict common, py::dict dispatch, py::dict combine) {
  prepare_signals(), prepare_gemm_signals();
  const Fields f{common};
  return {f["rank"],          f["ranks"],      f["use_pdl"],
          f["window"],        f["timeout_ns"], f["zeros_line"],
          f["peer_lines"],    f["released"],   f["routed"],
          f["published"],     f["silent"],     f["failed_at"],
          f["routing_table"], f.reports(),     {make_channel({dispatch}), make_channel({combine})}};
}

// A call that was given up on may return while Python shuts down. Python then ends the thread by
// unwinding it, which would abort the process, so it sleeps instead.
struct WithoutGil {
  PyThreadState* state = PyEval_SaveThread();

  ~WithoutGil() {
    try {
      PyEval_RestoreThread(state);
    } catch (...) {
      while (true) pause();
    }
  }
};

// Names the graph capture that a stream is in. Zero if there is none.
unsigned long long capture_id(int64_t stream) {
  cudaStreamCaptureStatus status;
  unsigned long long id = 0;
  check(cudaStreamGetCaptureInfo(Value{stream}, &status, &id), "asking about a graph capture");
  return status == cudaStreamCaptureStatusNone ? 0 : id + 1;
}

}  // namespace

PYBIND11_MODULE(MOE_COMM_MODULE, m) {
  using Blocks = py::call_guard<WithoutGil>;
  m.attr("arch") = MOE_COMM_ARCH;
  m.def("built_version", built_version);
  m.def("loaded_version", loaded_version);
  m.def("world", world);
  m.def("unique_id", [] { return py::bytes(unique_id()); });
  m.def("start", start, Blocks());
  m.def("allocate", allocate, Blocks());
  m.def("release", release, Blocks());
  m.def("peer_address", peer_address);
  m.def("ipc_page_size", ipc::page_size);
  m.def("ipc_create", ipc::create);
  m.def("ipc_map", ipc::map);
  m.def("ipc_unmap", ipc::unmap, Blocks());

  launchable<Signals, Step, 8>(m, "Signals").def(py::init(&make_signals));
  launchable<RowCopy, Copy, 35>(m, "RowCopy").def(py::init<int, bool, bool>());
  launchable<RowReduce, Sum, 45>(m, "RowReduce").def(py::init<int, bool>());
  launchable<ChainKernel, Chain, 179>(m, "Chain").def(py::init<Signals, int>());
  launchable<PushFinishedKernel, PushFinished, 36>(m, "PushFinished").def(py::init<Signals>());
  launchable<ReceiveKernel, Receive, 66>(m, "Receive").def(py::init<Signals, bool>());
  launchable<UnpackKernel, Unpack, 61>(m, "Unpack").def(py::init<int, bool>());
  launchable<PushKernel, Push, 51>(m, "Push").def(py::init<Signals, bool>());
  launchable<CollectKernel, Collect, 70>(m, "Collect").def(py::init<Signals, bool>());
  launchable<LLDispatchKernel, LLDispatch, 78>(m, "LLDispatch").def(py::init<Signals, bool>());
  launchable<LLCombineKernel, LLCombine, 129>(m, "LLCombine").def(py::init<Signals, bool>());
  m.def("await_blocks", [](py::dict job, int64_t stream) {
    const Fields f{job};
    await_blocks({f["signals"], f["expert_stride"], f["block_stride"], f["counts"], f["experts"],
                  f["block_rows"], f["threshold"]},
                 {f["timeout_ns"], f["silent"], f["ranks"], f.reports()}, Value{stream});
  });
  m.def("capture_id", capture_id);
  m.attr("triton_entry") = Entry{reinterpret_cast<int64_t>(launch_triton), 0};
  using Plan = LaunchPlan;
  py::class_<Plan>(m, "LaunchPlan", py::module_local())
      .def(py::init<decltype(Plan::constants), decltype(Plan::reads), decltype(Plan::operations),
                    decltype(Plan::steps)>())
      .def("play", &Plan::play);
}

}  // namespace moe_comm
