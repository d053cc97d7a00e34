// The extension module tandem.torch._native. _native.pyi describes it.

#include <pybind11/chrono.h>
#include <torch/csrc/utils/pybind.h>

#include <chrono>
#include <map>
#include <string>
#include <utility>
#include <vector>

#include "tandem/integrations/pytorch/native/backend/backend.h"
#include "tandem/integrations/pytorch/native/backend/errors.h"
#include "tandem/integrations/pytorch/native/cuda/hooks.h"

namespace tandem::pytorch {
namespace {

c10::intrusive_ptr<c10d::Backend> CreateBackend(
    const c10::intrusive_ptr<c10d::Store>& store, int rank, int size,
    std::chrono::milliseconds timeout, std::vector<int64_t> global_ranks) {
  return c10::make_intrusive<Backend>(store, rank, size, timeout,
                                      std::move(global_ranks));
}

// Returns `backend` as Tandem's, or throws if it is another.
Backend& AsTandem(const c10::intrusive_ptr<c10d::Backend>& backend) {
  auto* const ours = dynamic_cast<Backend*>(backend.get());
  if (ours != nullptr) return *ours;
  Fail(c10::str("the group's backend for CPU tensors is \"",
                backend->getBackendName(), "\", and not \"tandem\""));
}

std::map<std::string, size_t> CudaStatsByName(int device) {
  const tandem_memory_stats stats = CudaMemoryStats(device);
  return {{"live_bytes", stats.live_bytes},
          {"peak_live_bytes", stats.peak_live_bytes},
          {"reserved_bytes", stats.reserved_bytes},
          {"peak_reserved_bytes", stats.peak_reserved_bytes},
          {"backing_calls", stats.backing_calls}};
}

}  // namespace

PYBIND11_MODULE(_native, module) {
  using AnyBackend = const c10::intrusive_ptr<c10d::Backend>&;
  const pybind11::call_guard<pybind11::gil_scoped_release> without_gil;
  module.def("create_backend", CreateBackend, without_gil);
  module.def("close_all", Group::CloseAll, without_gil);
  module.def("transport",
             [](AnyBackend backend) { return AsTandem(backend).transport(); });
  module.def(
      "allocate",
      [](AnyBackend backend, int64_t count, at::ScalarType dtype) {
        return AsTandem(backend).allocateTensor(count, dtype);
      },
      without_gil);
  module.def("cuda_memory_stats", CudaStatsByName, without_gil);
}

}  // namespace tandem::pytorch
