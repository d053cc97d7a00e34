#ifndef TANDEM_C10D_NCCL_LIBRARY_COMMUNICATOR_H_
#define TANDEM_C10D_NCCL_LIBRARY_COMMUNICATOR_H_

#include <cuda.h>
#include <nccl.h>

#include <memory>
#include <thread>

#include "absl/functional/function_ref.h"
#include "absl/status/status.h"
#include "absl/status/statusor.h"
#include "tandem/c10d/backend.h"
#include "tandem/c10d/net/failure_detector.h"
#include "tandem/core/cuda/driver/driver.h"
#include "tandem/core/future.h"

// Every function of NCCL that Tandem calls.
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

// NCCL, loaded at run time so that a program starts without it.
struct Library {
  // Loads it on the first call. Thread-safe.
  static absl::StatusOr<const Library*> Load();

  // OK if the call has succeeded or is still in progress.
  absl::Status Check(ncclResult_t result) const;

// NOLINTNEXTLINE(bugprone-macro-parentheses)
#define TANDEM_DECLARE(function) decltype(&::function) function = nullptr;
  TANDEM_NCCL_FUNCTIONS(TANDEM_DECLARE)
#undef TANDEM_DECLARE
};

// A nonblocking NCCL communicator on one GPU. No call changes the thread's
// current device.
//
// Thread-compatible.
class Communicator {
 public:
  // Gives up if `failure detector` learns of a failure meanwhile.
  static absl::StatusOr<std::unique_ptr<Communicator>> Create(
      BackendContext& context, int device, FailureDetector& detector);

  ~Communicator();

  // Makes NCCL calls as one group; `calls` returns their first error. Requires
  // that the communicator is idle.
  absl::Status Launch(
      absl::FunctionRef<ncclResult_t(const Library&, ncclComm_t)> calls) const;

  // Returns whether it is idle: all that was launched is on its stream.
  absl::StatusOr<bool> Poll() const { return handle_.Poll(); }

  // Ending blocks, and may wait for the whole GPU, so it gets a thread. Only
  // the first call counts, and only AwaitEnd may follow. That waits a bounded
  // time.
  void BeginToEnd(bool orderly);
  void AwaitEnd();

 private:
  class Scope;

  // All that the thread which ends it needs.
  struct Handle {
    absl::StatusOr<bool> Poll() const;
    absl::Status AwaitIdle(Deadline deadline,
                           absl::FunctionRef<absl::Status()> check) const;
    void End(bool orderly) const;

    const Library* library;
    const cuda::Driver* driver;
    CUcontext context;
    ncclComm_t comm;
  };

  explicit Communicator(Handle handle) : handle_(handle) {}

  Handle handle_;
  std::optional<Future<>> ended_;
  std::thread ender_;
};

}  // namespace tandem::c10d::nccl

#endif  // TANDEM_C10D_NCCL_LIBRARY_COMMUNICATOR_H_
