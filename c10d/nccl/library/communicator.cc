#include "tandem/c10d/nccl/library/communicator.h"

#include <dlfcn.h>

#include <algorithm>
#include <cstring>
#include <string>
#include <utility>
#include <vector>

#include "absl/time/clock.h"
#include "tandem/core/status.h"
#include "tandem/core/threading/thread.h"

namespace tandem::c10d::nccl {
namespace {

// How long an orderly shutdown may take before it becomes an abort.
// AwaitShutdown allows the same time again for the abort.
constexpr absl::Duration kShutdownTimeout = absl::Seconds(10);

// Loads libnccl and looks up every function in TANDEM_NCCL_FUNCTIONS.
absl::StatusOr<const Library*> OpenLibrary() {
  void* file = dlopen("libnccl.so.2", RTLD_NOW);
  if (file == nullptr) {
    return Unavailable("NCCL is not installed, or not on LD_LIBRARY_PATH (%s)",
                       dlerror());
  }
  auto library = std::make_unique<Library>();
  const char* missing = nullptr;
  const auto find = [&]<typename F>(F& function, const char* symbol) {
    function = reinterpret_cast<F>(dlsym(file, symbol));
    if (function == nullptr) missing = symbol;
  };
#define TANDEM_FIND(function) find(library->function, #function);
  TANDEM_NCCL_FUNCTIONS(TANDEM_FIND)
#undef TANDEM_FIND
  if (missing != nullptr) {
    return Unavailable("NCCL is too old: it lacks %s", missing);
  }
  return library.release();
}

}  // namespace

absl::StatusOr<const Library*> Library::Load() {
  static const auto& library =
      *new absl::StatusOr<const Library*>(OpenLibrary());
  return library;
}

absl::Status Library::Check(ncclResult_t result) const {
  if (result == ncclSuccess || result == ncclInProgress) {
    return absl::OkStatus();
  }
  const absl::StatusCode code =
      result == ncclRemoteError || result == ncclSystemError
          ? absl::StatusCode::kUnavailable
      : result == ncclInvalidUsage ? absl::StatusCode::kFailedPrecondition
                                   : absl::StatusCode::kInternal;
  return {code,
          absl::StrFormat(
              "NCCL failed with %s; its last message in this process was: %s",
              ncclGetErrorString(result), ncclGetLastError(nullptr))};
}

// Makes the communicator's GPU the thread's current one while this object
// lives. NCCL has no device argument, and uses the current one.
class Communicator::ScopedContext {
 public:
  explicit ScopedContext(const Handle& handle)
      : driver_(*handle.driver),
        pushed_(driver_.cuCtxPushCurrent(handle.context) == CUDA_SUCCESS) {}
  ScopedContext(const ScopedContext&) = delete;
  ScopedContext& operator=(const ScopedContext&) = delete;
  ~ScopedContext() {
    CUcontext popped = nullptr;
    if (pushed_) driver_.cuCtxPopCurrent(&popped);
  }

 private:
  const cuda::Driver& driver_;
  const bool pushed_;
};

absl::StatusOr<std::unique_ptr<Communicator>> Communicator::Create(
    BackendContext& context, int device, FailureDetector& detector) {
  Handle handle = {};
  TANDEM_ASSIGN_OR_RETURN(handle.library, Library::Load());
  TANDEM_ASSIGN_OR_RETURN(handle.driver, cuda::Driver::Load());
  CUdevice gpu = 0;
  CUresult result = handle.driver->cuDeviceGet(&gpu, device);
  if (result == CUDA_SUCCESS) {
    result = handle.driver->cuDevicePrimaryCtxRetain(&handle.context, gpu);
  }
  if (result != CUDA_SUCCESS) {
    return handle.driver->Error(result, "opening the GPU");
  }

  const Library& nccl = *handle.library;
  const ScopedContext scope(handle);
  // Rank 0 creates the communicator's id, and passes it on through the store.
  ncclUniqueId id = {};
  if (context.rank() == 0) {
    TANDEM_RETURN_IF_ERROR(nccl.Check(nccl.ncclGetUniqueId(&id)));
  }
  TANDEM_ASSIGN_OR_RETURN(
      const std::vector<std::string> ids,
      context.Exchange({id.internal, context.rank() == 0 ? sizeof(id) : 0}));
  ids[0].copy(id.internal, sizeof(id));

  ncclConfig_t config = NCCL_CONFIG_INITIALIZER;
  config.blocking = 0;
  absl::Status status = nccl.Check(nccl.ncclCommInitRankConfig(
      &handle.comm, context.size(), id, context.rank(), &config));
  std::unique_ptr<Communicator> communicator(new Communicator(handle));
  if (status.ok()) {
    status = handle.AwaitIdle(context.deadline(),
                              [&] { return detector.failure(); });
  }
  TANDEM_RETURN_IF_ERROR(Annotate(
      status, absl::StrFormat("cannot start NCCL on cuda:%d", device)));
  return communicator;
}

Communicator::~Communicator() {
  StartShutdown(/*orderly=*/false);
  AwaitShutdown();
}

absl::Status Communicator::Launch(
    absl::FunctionRef<ncclResult_t(const Library&, ncclComm_t)> calls) const {
  const Library& nccl = *handle_.library;
  const ScopedContext scope(handle_);
  TANDEM_RETURN_IF_ERROR(nccl.Check(nccl.ncclGroupStart()));
  absl::Status status = nccl.Check(calls(nccl, handle_.comm));
  status.Update(nccl.Check(nccl.ncclGroupEnd()));
  return status;
}

void Communicator::StartShutdown(bool orderly) {
  if (shutdown_done_ || handle_.comm == nullptr) return;
  Promise<> promise;
  shutdown_done_ = promise.future();
  auto thread = StartThread(
      "tandem-nccl-end",
      [handle = handle_, orderly, promise = std::move(promise)]() mutable {
        handle.ShutDown(orderly);
        promise.Set();
      });
  if (!thread.ok()) return handle_.ShutDown(orderly);
  // The process may exit before anything could join the thread.
  thread->detach();
}

void Communicator::AwaitShutdown() {
  // Wait only once, or the destructor would wait again for a stuck shutdown.
  if (!shutdown_done_) return;
  std::exchange(*shutdown_done_, Future<>()).WaitFor(2 * kShutdownTimeout);
}

absl::StatusOr<bool> Communicator::Handle::Poll() const {
  ncclResult_t state = ncclSuccess;
  TANDEM_RETURN_IF_ERROR(
      library->Check(library->ncclCommGetAsyncError(comm, &state)));
  TANDEM_RETURN_IF_ERROR(library->Check(state));
  return state == ncclSuccess;
}

absl::Status Communicator::Handle::AwaitIdle(
    Deadline deadline, absl::FunctionRef<absl::Status()> check) const {
  const Stopwatch waited;
  while (true) {
    TANDEM_ASSIGN_OR_RETURN(const bool idle, Poll());
    if (idle) return absl::OkStatus();
    TANDEM_RETURN_IF_ERROR(check());
    if (deadline.Expired()) {
      return DeadlineExceeded("it did not finish in time");
    }
    absl::SleepFor(std::clamp(waited.Elapsed() / 8, absl::Microseconds(50),
                              absl::Milliseconds(10)));
  }
}

void Communicator::Handle::ShutDown(bool orderly) const {
  const ScopedContext scope(*this);
  // ncclCommDestroy frees nothing if the communicator has failed or is busy, so
  // abort unless finalising succeeds.
  const bool finalized =
      orderly && library->Check(library->ncclCommFinalize(comm)).ok() &&
      AwaitIdle(Deadline::After(kShutdownTimeout), absl::OkStatus).ok();
  (finalized ? library->ncclCommDestroy : library->ncclCommAbort)(comm);
}

}  // namespace tandem::c10d::nccl
