#ifndef TANDEM_C10D_NCCL_LIBRARY_COMMUNICATOR_H_
#define TANDEM_C10D_NCCL_LIBRARY_COMMUNICATOR_H_

#include <cuda.h>
#include <nccl.h>

#include <memory>

#include "absl/functional/function_ref.h"
#include "absl/status/status.h"
#include "absl/status/statusor.h"
#include "tandem/c10d/backend.h"
#include "tandem/c10d/nccl/library/library.h"
#include "tandem/core/cuda/driver/driver.h"
#include "tandem/core/deadline.h"
#include "tandem/core/threading/mutex.h"

namespace tandem::c10d::nccl {

// A nonblocking NCCL communicator on one GPU. Its NCCL calls may return while a
// thread of NCCL's is still working on them. Any launch may have to connect to
// peers first, and so may last until they make theirs.
//
// When a peer fails, NCCL may notice before Tandem's own connections do, and
// its error names no rank. So an error of NCCL's is held back for half a
// second, in which the caller can find a better one.
//
// No method changes the calling thread's current device.
//
// Thread-safe. `mutex_` keeps NCCL's rule that one thread at a time uses a
// communicator. Abort or Destroy must be called before the destructor.
class Communicator {
 public:
  enum class State {
    kIdle,     // Everything that was launched is on its stream.
    kBusy,     // NCCL is still working on the last call.
    kFailing,  // NCCL has reported an error, which is being held back.
  };

  // While it lives, makes the communicator's GPU the thread's current one,
  // since NCCL has no device argument. It also relaxes the thread's capture
  // mode, so that NCCL does not invalidate a capture on another stream.
  class ScopedContext {
   public:
    explicit ScopedContext(const Communicator& communicator);
    ScopedContext(const ScopedContext&) = delete;
    ScopedContext& operator=(const ScopedContext&) = delete;
    ~ScopedContext();

   private:
    const cuda::Driver& driver_;
    const bool pushed_;
    CUstreamCaptureMode mode_ = CU_STREAM_CAPTURE_MODE_RELAXED;
  };

  // Loads NCCL, and returns a communicator on GPU `device` that awaits Init.
  static absl::StatusOr<std::shared_ptr<Communicator>> Create(int device);

  const Library& library() const { return nccl_; }

  // Connects the context's ranks, all of which must call this. Blocks until
  // that is done, the context's deadline passes, or `check` returns an error.
  absl::Status Init(BackendContext& context,
                    absl::FunctionRef<absl::Status()> check);

  // Runs `calls` between ncclGroupStart and ncclGroupEnd. `calls` makes NCCL
  // calls and returns their first error, which Poll then reports. Requires that
  // the communicator is idle.
  void Launch(
      absl::FunctionRef<ncclResult_t(const Library&, ncclComm_t)> calls);

  // Returns the state, the cause given to Abort, or an error of NCCL's that has
  // been held back for long enough.
  absl::StatusOr<State> Poll();

  // Makes NCCL's kernels quit, which leaves their outputs invalid, and frees
  // the communicator. The first step needs no call to the driver, and so works
  // while that is blocked. The second waits for the whole GPU, and for the
  // graphs that hold the communicator. Requires a ScopedContext.
  void Abort(const absl::Status& cause);

  // Frees an idle communicator in the orderly way, or aborts it if that fails.
  // It waits as Abort does, and for the peers to free theirs. Requires a
  // ScopedContext.
  void Destroy();

 private:
  Communicator(const Library& nccl, const cuda::Driver& driver,
               CUcontext context, int device)
      : nccl_(nccl), driver_(driver), context_(context), device_(device) {}

  // Keeps `result` if it is NCCL's first error.
  void Note(ncclResult_t result) ABSL_EXCLUSIVE_LOCKS_REQUIRED(mutex_);

  // Polls until the communicator is idle. Fails if Poll or `check` does, or if
  // `deadline` passes.
  absl::Status AwaitIdle(Deadline deadline,
                         absl::FunctionRef<absl::Status()> check);

  // Makes Poll return `cause` from now on, and hands over NCCL's handle.
  ncclComm_t TakeHandle(const absl::Status& cause);

  const Library& nccl_;
  const cuda::Driver& driver_;
  CUctx_st* const context_;  // The GPU's primary context.
  const int device_;

  Mutex mutex_;
  ncclComm_t comm_ ABSL_GUARDED_BY(mutex_) = nullptr;
  // The first error, and the time from which Poll returns it.
  absl::Status error_ ABSL_GUARDED_BY(mutex_);
  Deadline error_is_due_ ABSL_GUARDED_BY(mutex_) = Deadline::Never();
};

}  // namespace tandem::c10d::nccl

#endif  // TANDEM_C10D_NCCL_LIBRARY_COMMUNICATOR_H_
