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

// For an orderly end, before it becomes an abort; and then for that.
constexpr absl::Duration kPatience = absl::Seconds(10);

absl::StatusOr<const Library*> Open() {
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
  static const auto& library = *new absl::StatusOr<const Library*>(Open());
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

// Makes the GPU the thread's current one, which is how NCCL is told of it.
class Communicator::Scope {
 public:
  explicit Scope(const Handle& handle)
      : driver_(*handle.driver),
        pushed_(driver_.cuCtxPushCurrent(handle.context) == CUDA_SUCCESS) {}
  Scope(const Scope&) = delete;
  Scope& operator=(const Scope&) = delete;
  ~Scope() {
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
  const Scope scope(handle);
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
  BeginToEnd(/*orderly=*/false);
  AwaitEnd();
}

absl::Status Communicator::Launch(
    absl::FunctionRef<ncclResult_t(const Library&, ncclComm_t)> calls) const {
  const Library& nccl = *handle_.library;
  const Scope scope(handle_);
  TANDEM_RETURN_IF_ERROR(nccl.Check(nccl.ncclGroupStart()));
  absl::Status status = nccl.Check(calls(nccl, handle_.comm));
  status.Update(nccl.Check(nccl.ncclGroupEnd()));
  return status;
}

void Communicator::BeginToEnd(bool orderly) {
  if (ended_ || handle_.comm == nullptr) return;
  Promise<> promise;
  ended_ = promise.future();
  auto thread = StartThread(
      "tandem-nccl-end",
      [handle = handle_, orderly, promise = std::move(promise)]() mutable {
        handle.End(orderly);
        promise.Set();
      });
  if (!thread.ok()) return handle_.End(orderly);
  ender_ = *std::move(thread);
}

void Communicator::AwaitEnd() {
  if (!ender_.joinable()) return;
  if (ended_.value_or(Future<>()).WaitFor(2 * kPatience)) return ender_.join();
  ender_.detach();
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

void Communicator::Handle::End(bool orderly) const {
  const Scope scope(*this);
  // Destroying one that has failed or is busy would free nothing.
  const bool finalized =
      orderly && library->Check(library->ncclCommFinalize(comm)).ok() &&
      AwaitIdle(Deadline::After(kPatience), absl::OkStatus).ok();
  (finalized ? library->ncclCommDestroy : library->ncclCommAbort)(comm);
}

}  // namespace tandem::c10d::nccl
