#include "tandem/integrations/pytorch/native/backend/interpreter.h"

#include <pybind11/pybind11.h>
#include <unistd.h>

#include <algorithm>
#include <optional>

namespace tandem::pytorch {
namespace {

// The longest time for which Ctrl-C goes unnoticed.
constexpr std::chrono::milliseconds kSignalCheckInterval(100);

}  // namespace

bool HoldsGil() { return Py_IsInitialized() != 0 && PyGILState_Check() != 0; }

bool IsInsidePythonFunction(const char* name) {
  if (!HoldsGil()) return false;
  auto frame = pybind11::reinterpret_borrow<pybind11::object>(
      reinterpret_cast<PyObject*>(PyEval_GetFrame()));
  const pybind11::str wanted(name);
  for (; frame && !frame.is_none(); frame = frame.attr("f_back")) {
    if (wanted.equal(frame.attr("f_code").attr("co_name"))) return true;
  }
  return false;
}

void WithoutGil(const std::function<void()>& function) {
  std::optional<pybind11::gil_scoped_release> release;
  if (HoldsGil()) release.emplace();
  function();
}

void CheckSignals() {
  // Python runs its handlers only on the main thread. Any other thread that
  // takes the GIL while the interpreter is shutting down is ended.
  if (gettid() != getpid() || Py_IsInitialized() == 0) return;
  const pybind11::gil_scoped_acquire acquire;
  if (PyErr_CheckSignals() != 0) throw pybind11::error_already_set();
}

bool WaitInterruptibly(const std::function<bool(int64_t)>& wait_for,
                       std::chrono::milliseconds timeout) {
  std::optional<pybind11::gil_scoped_release> release;
  if (HoldsGil()) release.emplace();
  const bool has_limit = timeout.count() > 0;
  for (auto left = timeout; !has_limit || left.count() > 0;
       left -= kSignalCheckInterval) {
    const auto slice =
        has_limit ? std::min(left, kSignalCheckInterval) : kSignalCheckInterval;
    if (wait_for(slice.count())) return true;
    CheckSignals();
  }
  return false;
}

}  // namespace tandem::pytorch
