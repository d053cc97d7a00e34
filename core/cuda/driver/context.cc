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
  return std::unique_ptr<Context>(new Context(driver, index, device, handle));
}

std::string Context::name() const { return absl::StrFormat("cuda:%d", index_); }

absl::Status Context::Error(CUresult result, const char* call) const {
  if (HostFunctionScope::active()) {
    return FailedPrecondition("%s: a host function on a GPU may not call %s",
                              name(), call);
  }
  return Annotate(driver_.Error(result, call), name());
}

uint64_t Context::CaptureOf(CUstream stream) const {
  CUstreamCaptureStatus status = CU_STREAM_CAPTURE_STATUS_NONE;
  cuuint64_t id = 0;
  const CUresult result = Call(&Driver::cuStreamGetCaptureInfo, stream, &status,
                               &id, nullptr, nullptr, nullptr, nullptr);
  if (result == CUDA_ERROR_STREAM_CAPTURE_IMPLICIT) return kBlockedByCapture;
  // The next call on the stream reports any other error.
  if (result != CUDA_SUCCESS || status == CU_STREAM_CAPTURE_STATUS_NONE) {
    return 0;
  }
  // The driver's ids may start at zero.
  return status == CU_STREAM_CAPTURE_STATUS_ACTIVE ? id + 1 : kBlockedByCapture;
}

// Two threads may both load it; one copy then lies unused.
absl::StatusOr<CUfunction> Context::CombineKernel() {
  static constexpr char kPtx[] =
#include "core/cuda/combine.ptx.inc"
      ;
  CUfunction kernel = combine_kernel_.load();
  if (kernel != nullptr) return kernel;
  CUmodule module = nullptr;
  TANDEM_RETURN_IF_ERROR(
      TANDEM_CUDA_CALL(*this, cuModuleLoadData, &module, &kPtx[0]));
  TANDEM_RETURN_IF_ERROR(TANDEM_CUDA_CALL(*this, cuModuleGetFunction, &kernel,
                                          module, "tandem_combine"));
  combine_kernel_.store(kernel);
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

absl::StatusOr<Gate> Context::TakeGate() {
  if (const MutexLock lock(mutex_); !spare_gates_.empty()) {
    const Gate gate = spare_gates_.back();
    spare_gates_.pop_back();
    return gate;
  }
  constexpr size_t kGates = 1024;
  void* page = nullptr;
  CUdeviceptr address = 0;
  TANDEM_RETURN_IF_ERROR(TANDEM_CUDA_CALL(*this, cuMemHostAlloc, &page,
                                          kGates * sizeof(uint32_t),
                                          CU_MEMHOSTALLOC_DEVICEMAP));
  TANDEM_RETURN_IF_ERROR(
      TANDEM_CUDA_CALL(*this, cuMemHostGetDevicePointer, &address, page, 0));
  auto* words = static_cast<uint32_t*>(page);
  std::fill_n(words, kGates, 0);
  const MutexLock lock(mutex_);
  for (size_t i = 1; i < kGates; ++i) {
    spare_gates_.push_back({&words[i], address + i * sizeof(uint32_t), 1});
  }
  return Gate{words, address, 1};
}

void Context::Open(const Gate& gate) {
  std::atomic_ref(*gate.word).store(gate.open_value, std::memory_order_release);
  // Streams wait for at least their value, so the word can serve again before
  // this one has looked at it.
  const MutexLock lock(mutex_);
  spare_gates_.push_back({gate.word, gate.address, gate.open_value + 1});
}

void Context::KeepForGood(std::shared_ptr<void> object) {
  const MutexLock lock(mutex_);
  kept_.push_back(std::move(object));
}

}  // namespace tandem::cuda
