#include "tandem/c10d/nccl/library/communicator.h"

#include <algorithm>
#include <string>
#include <utility>
#include <vector>

#include "absl/time/clock.h"
#include "tandem/core/status.h"

namespace tandem::c10d::nccl {
namespace {

// How long Poll holds back an error of NCCL's.
constexpr absl::Duration kErrorHoldTime = absl::Milliseconds(500);

// How long finalising may take before Destroy aborts instead.
constexpr absl::Duration kFinalizeTimeout = absl::Seconds(10);

}  // namespace

Communicator::ScopedContext::ScopedContext(const Communicator& communicator)
    : driver_(communicator.driver_),
      pushed_(driver_.cuCtxPushCurrent(communicator.context_) == CUDA_SUCCESS) {
  driver_.cuThreadExchangeStreamCaptureMode(&mode_);
}

Communicator::ScopedContext::~ScopedContext() {
  driver_.cuThreadExchangeStreamCaptureMode(&mode_);
  CUcontext popped = nullptr;
  if (pushed_) driver_.cuCtxPopCurrent(&popped);
}

absl::StatusOr<std::shared_ptr<Communicator>> Communicator::Create(int device) {
  TANDEM_ASSIGN_OR_RETURN(const Library* nccl, Library::Load());
  TANDEM_ASSIGN_OR_RETURN(const cuda::Driver* driver, cuda::Driver::Load());
  CUdevice gpu = 0;
  CUcontext context = nullptr;
  CUresult result = driver->cuDeviceGet(&gpu, device);
  if (result == CUDA_SUCCESS) {
    result = driver->cuDevicePrimaryCtxRetain(&context, gpu);
  }
  if (result != CUDA_SUCCESS) return driver->Error(result, "opening the GPU");
  return std::shared_ptr<Communicator>(
      new Communicator(*nccl, *driver, context, device));
}

absl::Status Communicator::Init(BackendContext& context,
                                absl::FunctionRef<absl::Status()> check) {
  const ScopedContext scope(*this);
  // Rank 0 creates the communicator's id, and passes it on through the store.
  ncclUniqueId id = {};
  if (context.rank() == 0) {
    TANDEM_RETURN_IF_ERROR(nccl_.Check(nccl_.ncclGetUniqueId(&id)));
  }
  TANDEM_ASSIGN_OR_RETURN(
      const std::vector<std::string> ids,
      context.Exchange({id.internal, context.rank() == 0 ? sizeof(id) : 0}));
  ids[0].copy(id.internal, sizeof(id));

  ncclConfig_t config = NCCL_CONFIG_INITIALIZER;
  config.blocking = 0;
  {
    const MutexLock lock(mutex_);
    Note(nccl_.ncclCommInitRankConfig(&comm_, context.size(), id,
                                      context.rank(), &config));
  }
  return Annotate(AwaitIdle(context.deadline(), check),
                  absl::StrFormat("cannot start NCCL on cuda:%d", device_));
}

void Communicator::Launch(
    absl::FunctionRef<ncclResult_t(const Library&, ncclComm_t)> calls) {
  // Before the lock, which Abort needs, since the driver may block this call.
  const ScopedContext scope(*this);
  const MutexLock lock(mutex_);
  if (error_.ok()) Note(nccl_.ncclGroupStart());
  if (!error_.ok()) return;
  Note(calls(nccl_, comm_));
  Note(nccl_.ncclGroupEnd());
}

absl::StatusOr<Communicator::State> Communicator::Poll() {
  const MutexLock lock(mutex_);
  ncclResult_t state = ncclSuccess;
  if (error_.ok()) Note(nccl_.ncclCommGetAsyncError(comm_, &state));
  Note(state);
  if (error_.ok()) return state == ncclSuccess ? State::kIdle : State::kBusy;
  if (error_is_due_.Expired()) return error_;
  return State::kFailing;
}

void Communicator::Abort(const absl::Status& cause) {
  if (ncclComm* const comm = TakeHandle(cause)) nccl_.ncclCommAbort(comm);
}

void Communicator::Destroy() {
  if (const MutexLock lock(mutex_); error_.ok()) {
    Note(nccl_.ncclCommFinalize(comm_));
  }
  // ncclCommDestroy frees nothing if the communicator has failed or is busy.
  const absl::Status finalized =
      AwaitIdle(Deadline::After(kFinalizeTimeout), absl::OkStatus);
  if (!finalized.ok()) return Abort(finalized);
  nccl_.ncclCommDestroy(TakeHandle(FailedPrecondition("the group is closed")));
}

void Communicator::Note(ncclResult_t result) {
  if (!error_.ok()) return;
  error_ = nccl_.Check(result);
  if (!error_.ok()) error_is_due_ = Deadline::After(kErrorHoldTime);
}

absl::Status Communicator::AwaitIdle(Deadline deadline,
                                     absl::FunctionRef<absl::Status()> check) {
  const Stopwatch waited;
  while (true) {
    TANDEM_ASSIGN_OR_RETURN(const State state, Poll());
    if (state == State::kIdle) return absl::OkStatus();
    TANDEM_RETURN_IF_ERROR(check());
    if (state == State::kBusy && deadline.Expired()) {
      return DeadlineExceeded("it did not finish in time");
    }
    absl::SleepFor(std::clamp(waited.Elapsed() / 8, absl::Microseconds(50),
                              absl::Milliseconds(10)));
  }
}

ncclComm_t Communicator::TakeHandle(const absl::Status& cause) {
  const MutexLock lock(mutex_);
  error_ = cause;
  error_is_due_ = Deadline::After(absl::ZeroDuration());
  return std::exchange(comm_, nullptr);
}

}  // namespace tandem::c10d::nccl
