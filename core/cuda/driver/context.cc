#include "tandem/core/cuda/driver/context.h"

#include <algorithm>
#include <atomic>
#include <utility>

#include "tandem/core/status.h"

namespace tandem::cuda {

absl::StatusOr<std::unique_ptr<Context>> Context::Open(const Driver& driver,
                                                       int index) {
  if (HostFunctionScope::active()) {
    return FailedPrecondition("a host function on a GPU may not open one");
  }
  CUdevice device = 0;
  CUcontext handle = nullptr;
  CUresult result = driver.cuDeviceGet(&device, index);
  if (result == CUDA_SUCCESS) {
    result = driver.cuDevicePrimaryCtxRetain(&handle, device);
  }
  if (result != CUDA_SUCCESS) {
    return driver.Error(result, absl::StrFormat("opening cuda:%d", index));
  }
  std::unique_ptr<Context> context(new Context(driver, index, device, handle));
  // Later on, nobody could be told that a thread was refused.
  TANDEM_RETURN_IF_ERROR(context->callbacks_.StartFirstThread());
  TANDEM_RETURN_IF_ERROR(context->poller().StartThread());
  // Loading and pinning may wait for the whole GPU. Later on that could
  // deadlock, since a stream may then be waiting for a peer or for this thread.
  context->combine_kernel_ = context->LoadCombineKernel();
  if (const auto flag = context->TakeFlag(); flag.ok()) context->SetFlag(*flag);
  return context;
}

std::string Context::name() const { return absl::StrFormat("cuda:%d", index_); }

absl::Status Context::Error(CUresult result, const char* call) const {
  TANDEM_RETURN_IF_ERROR(driver_.stamp.Check(name()));
  if (HostFunctionScope::active()) {
    return FailedPrecondition("%s: a host function on a GPU may not call %s",
                              name(), call);
  }
  return Annotate(driver_.Error(result, call), name());
}

uint64_t Context::CaptureIdOf(CUstream stream) const {
  CUstreamCaptureStatus status = CU_STREAM_CAPTURE_STATUS_NONE;
  cuuint64_t id = 0;
  const CUresult result =
      CallCaptureSafe(&Driver::cuStreamGetCaptureInfo, stream, &status, &id,
                      nullptr, nullptr, nullptr, nullptr);
  if (result == CUDA_ERROR_STREAM_CAPTURE_IMPLICIT) return kBlockedByCapture;
  // The next call on the stream reports any other error.
  if (result != CUDA_SUCCESS || status == CU_STREAM_CAPTURE_STATUS_NONE) {
    return 0;
  }
  // Add one, since the driver's ids may start at 0, which here means no
  // capture.
  return status == CU_STREAM_CAPTURE_STATUS_ACTIVE ? id + 1 : kBlockedByCapture;
}

absl::StatusOr<CUfunction> Context::LoadCombineKernel() const {
  static constexpr char kPtx[] =
#include "core/cuda/combine.ptx.inc"
      ;
  CUmodule module = nullptr;
  CUfunction kernel = nullptr;
  TANDEM_RETURN_IF_ERROR(
      TANDEM_CUDA_CALL(*this, cuModuleLoadData, &module, &kPtx[0]));
  TANDEM_RETURN_IF_ERROR(TANDEM_CUDA_CALL(*this, cuModuleGetFunction, &kernel,
                                          module, "tandem_combine"));
  // The driver may otherwise put off part of the loading until the first
  // launch.
  if (driver_.load_function != nullptr) {
    TANDEM_RETURN_IF_ERROR(
        Check(Call(&Driver::load_function, kernel), "cuFuncLoad"));
  }
  return kernel;
}

absl::StatusOr<CUevent> Context::TakeEvent() {
  CUevent event = nullptr;
  if (const MutexLock lock(mutex_); !spare_events_.empty()) {
    event = spare_events_.back();
    spare_events_.pop_back();
    return event;
  }
  TANDEM_RETURN_IF_ERROR(
      TANDEM_CUDA_CALL(*this, cuEventCreate, &event, CU_EVENT_DISABLE_TIMING));
  return event;
}

void Context::ReturnEvent(CUevent event) {
  const MutexLock lock(mutex_);
  spare_events_.push_back(event);
}

absl::StatusOr<WaitFlag> Context::TakeFlag() {
  if (const MutexLock lock(mutex_); !spare_flags_.empty()) {
    const WaitFlag flag = spare_flags_.back();
    spare_flags_.pop_back();
    return flag;
  }
  // Pin a new page, return its first word as a flag, and pool the others.
  constexpr size_t kFlagsPerPage = 1024;
  void* page = nullptr;
  CUdeviceptr address = 0;
  TANDEM_RETURN_IF_ERROR(TANDEM_CUDA_CALL(*this, cuMemHostAlloc, &page,
                                          kFlagsPerPage * sizeof(uint32_t),
                                          CU_MEMHOSTALLOC_DEVICEMAP));
  TANDEM_RETURN_IF_ERROR(
      TANDEM_CUDA_CALL(*this, cuMemHostGetDevicePointer, &address, page, 0));
  auto* words = static_cast<uint32_t*>(page);
  std::fill_n(words, kFlagsPerPage, 0);
  const MutexLock lock(mutex_);
  for (size_t i = 1; i < kFlagsPerPage; ++i) {
    spare_flags_.push_back({&words[i], address + i * sizeof(uint32_t), 1});
  }
  return WaitFlag{words, address, 1};
}

void Context::SetFlag(const WaitFlag& flag) {
  std::atomic_ref(*flag.word).store(flag.set_value, std::memory_order_release);
  // A stream waits for the word to be at least its value. The word can
  // therefore be reused with the next value even before that stream has read
  // this one.
  const MutexLock lock(mutex_);
  spare_flags_.push_back({flag.word, flag.address, flag.set_value + 1});
}

void Context::KeepUntilExit(std::shared_ptr<void> object) {
  const MutexLock lock(mutex_);
  kept_until_exit_.push_back(std::move(object));
}

}  // namespace tandem::cuda
