// The extension module tandem.torch._native. _native.pyi describes it.

#include <pybind11/chrono.h>
#include <torch/csrc/utils/pybind.h>

#include <chrono>
#include <map>
#include <memory>
#include <string>
#include <utility>
#include <vector>

#include "tandem/integrations/pytorch/native/backend/backend.h"
#include "tandem/integrations/pytorch/native/backend/errors.h"
#include "tandem/integrations/pytorch/native/backend/group_store.h"
#include "tandem/integrations/pytorch/native/backend/job.h"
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

std::shared_ptr<tandem_group> HandleOf(
    const c10::intrusive_ptr<c10d::Backend>& backend) {
  return AsTandem(backend).group()->handle();
}

// Defines what tandem/torch/_job.py calls.
void DefineJobFunctions(pybind11::module_& module) {
  using AnyBackend = const c10::intrusive_ptr<c10d::Backend>&;
  using std::chrono::milliseconds;
  const pybind11::call_guard<pybind11::gil_scoped_release> without_gil;
  module.def("create_job", CreateJob, without_gil);
  module.def("is_from_job", [](AnyBackend backend) {
    const auto* const ours = dynamic_cast<Backend*>(backend.get());
    return ours != nullptr && ours->group()->is_adopted();
  });
  module.def(
      "regroup",
      [](AnyBackend backend, milliseconds patience, int min_size) {
        return Regroup(AsTandem(backend), patience, min_size);
      },
      without_gil);
  module.def(
      "grow",
      [](AnyBackend backend, milliseconds patience, int min_size,
         int max_size) {
        return Grow(AsTandem(backend), patience, min_size, max_size);
      },
      without_gil);
  module.def(
      "abort",
      [](AnyBackend backend, const std::string& reason) {
        AsTandem(backend).group()->Abort(reason.c_str());
      },
      without_gil);
  module.def("group_store",
             [](AnyBackend backend,
                std::string host) -> c10::intrusive_ptr<c10d::Store> {
               return c10::make_intrusive<GroupStore>(
                   HandleOf(backend).get(), std::move(host),
                   AsTandem(backend).timeout());
             });
  module.def("epoch", [](AnyBackend backend) {
    return tandem_group_epoch(HandleOf(backend).get());
  });
  module.def("initial_size", [](AnyBackend backend) {
    return tandem_group_initial_size(HandleOf(backend).get());
  });
  module.def("parent_ranks", [](AnyBackend backend) {
    const std::shared_ptr<tandem_group> group = HandleOf(backend);
    const int* ranks = nullptr;
    const size_t count = tandem_group_parent_ranks(group.get(), &ranks);
    return std::vector<int>(ranks, ranks + count);
  });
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
  DefineJobFunctions(module);
}

}  // namespace tandem::pytorch
