// Loads the NCCL library, and manages the life of a communicator.

#ifndef TANDEM_C10D_NCCL_LIBRARY_COMMUNICATOR_H_
#define TANDEM_C10D_NCCL_LIBRARY_COMMUNICATOR_H_

#include <cuda.h>
#include <nccl.h>

#include <memory>
#include <optional>

#include "absl/functional/function_ref.h"
#include "absl/status/status.h"
#include "absl/status/statusor.h"
#include "tandem/c10d/backend.h"
#include "tandem/c10d/net/failure_detector.h"
#include "tandem/core/cuda/driver/driver.h"
#include "tandem/core/future.h"

// Applies the macro X to the name of every NCCL function that Tandem calls.
#define TANDEM_NCCL_FUNCTIONS(X) \
  X(ncclAllGather)               \
  X(ncclAllReduce)               \
  X(ncclBroadcast)               \
  X(ncclCommAbort)               \
  X(ncclCommDestroy)             \
  X(ncclCommFinalize)            \
  X(ncclCommGetAsyncError)       \
  X(ncclCommInitRankConfig)      \
  X(ncclGetErrorString)          \
  X(ncclGetLastError)            \
  X(ncclGetUniqueId)             \
  X(ncclGroupEnd)                \
  X(ncclGroupStart)              \
  X(ncclRecv)                    \
  X(ncclReduce)                  \
  X(ncclReduceScatter)           \
  X(ncclSend)

namespace tandem::c10d::nccl {

// Pointers to NCCL's functions. The library is loaded at run time, so that a
// program can start on a machine without it.
struct Library {
  // Returns the library, which the first call loads and which lasts until exit.
  // Returns Unavailable if NCCL is missing or too old. Thread-safe.
  static absl::StatusOr<const Library*> Load();

  // Converts an NCCL result to a Status. ncclInProgress counts as OK.
  absl::Status Check(ncclResult_t result) const;

// NOLINTNEXTLINE(bugprone-macro-parentheses)
#define TANDEM_DECLARE(function) decltype(&::function) function = nullptr;
  TANDEM_NCCL_FUNCTIONS(TANDEM_DECLARE)
#undef TANDEM_DECLARE
};

// A nonblocking NCCL communicator on one GPU. Its NCCL calls may return while a
// thread of NCCL's is still working on them. The communicator is "idle" once
// that work is over, and no new calls may be launched until then.
//
// No method changes the calling thread's current device.
//
// Thread-compatible.
class Communicator {
 public:
  // Creates the communicator of the context's ranks on GPU `device`. All ranks
  // must call this. Blocks until the communicator is ready, the context's
  // deadline passes, or `detector` learns of a failure.
  static absl::StatusOr<std::unique_ptr<Communicator>> Create(
      BackendContext& context, int device, FailureDetector& detector);

  // Aborts the communicator unless a shutdown has started, and calls
  // AwaitShutdown.
  ~Communicator();

  // Runs `calls` between ncclGroupStart and ncclGroupEnd. `calls` makes NCCL
  // calls and returns their first error. Requires that the communicator is
  // idle.
  absl::Status Launch(
      absl::FunctionRef<ncclResult_t(const Library&, ncclComm_t)> calls) const;

  // Returns whether the communicator is idle, so that everything launched is on
  // its stream. Returns NCCL's asynchronous error, if there is one.
  absl::StatusOr<bool> Poll() const { return handle_.Poll(); }

  // Starts to free the communicator: after its pending work if `orderly`, and
  // otherwise by aborting that work. NCCL blocks for this, and may wait for the
  // whole GPU, so it runs on a new thread if one can be started. Only the first
  // call has an effect, and only AwaitShutdown may follow it.
  void StartShutdown(bool orderly);

  // Blocks until the shutdown has finished, for 20 seconds at most. After that
  // the shutdown thread is left to finish alone.
  void AwaitShutdown();

 private:
  class ScopedContext;

  // Everything needed to use the communicator. The shutdown thread has its own
  // copy, since it may outlive the Communicator.
  struct Handle {
    // Implements Communicator::Poll.
    absl::StatusOr<bool> Poll() const;

    // Polls until the communicator is idle. Fails if NCCL reports an error,
    // `check` returns one, or `deadline` passes.
    absl::Status AwaitIdle(Deadline deadline,
                           absl::FunctionRef<absl::Status()> check) const;

    // Frees the communicator, and blocks meanwhile. Finalises and destroys it
    // if `orderly`; aborts it otherwise, or if finalising fails or takes too
    // long.
    void ShutDown(bool orderly) const;

    const Library* library;
    const cuda::Driver* driver;
    // The GPU's primary context.
    CUcontext context;
    ncclComm_t comm;
  };

  explicit Communicator(Handle handle) : handle_(handle) {}

  Handle handle_;
  // Set by StartShutdown. The shutdown thread completes it.
  std::optional<Future<>> shutdown_done_;
};

}  // namespace tandem::c10d::nccl

#endif  // TANDEM_C10D_NCCL_LIBRARY_COMMUNICATOR_H_
