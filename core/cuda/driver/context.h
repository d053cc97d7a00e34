#ifndef TANDEM_CORE_CUDA_DRIVER_CONTEXT_H_
#define TANDEM_CORE_CUDA_DRIVER_CONTEXT_H_

#include <atomic>
#include <cstddef>
#include <cstdint>
#include <memory>
#include <string>
#include <vector>

#include "absl/status/status.h"
#include "absl/status/statusor.h"
#include "tandem/core/async/user_code.h"
#include "tandem/core/cuda/driver/driver.h"
#include "tandem/core/cuda/stream/poller.h"
#include "tandem/core/executor.h"
#include "tandem/core/threading/mutex.h"

// Calls a function of the driver in a Context, and returns a Status.
#define TANDEM_CUDA_CALL(context, function, ...)                      \
  (context).Check(                                                    \
      (context).Call(&::tandem::cuda::Driver::function, __VA_ARGS__), \
      #function)

namespace tandem::cuda {

inline CUdeviceptr ToDevicePointer(const void* address) {
  return reinterpret_cast<CUdeviceptr>(address);
}
inline std::byte* FromDevicePointer(CUdeviceptr address) {
  // NOLINTNEXTLINE(performance-no-int-to-ptr)
  return reinterpret_cast<std::byte*>(address);
}

using internal::HostFunctionScope;

// A word of pinned memory that a stream waits on until the host opens it.
struct Gate {
  uint32_t* word;
  CUdeviceptr address;  // Of the word, for the GPU.
  uint32_t open_value;
};

// The primary context of one GPU, and what its streams share. It is never
// destroyed, so they refer to it plainly.
//
// Thread-safe.
class Context {
 public:
  static absl::StatusOr<std::unique_ptr<Context>> Open(const Driver& driver,
                                                       int index);

  int index() const { return index_; }
  std::string name() const;
  CUdevice device() const { return device_; }
  CUcontext handle() const { return handle_; }

  // Calls the driver with this context current, and leaves the thread as it
  // was. The call does not disturb a graph capture on another stream.
  template <typename F, typename... Args>
  CUresult Call(F Driver::* function, Args... arguments) const {
    if (HostFunctionScope::active()) return CUDA_ERROR_NOT_PERMITTED;
    if (const CUresult pushed = driver_.cuCtxPushCurrent(handle_);
        pushed != CUDA_SUCCESS) {
      return pushed;
    }
    CUstreamCaptureMode mode = CU_STREAM_CAPTURE_MODE_RELAXED;
    driver_.cuThreadExchangeStreamCaptureMode(&mode);
    const CUresult result = (driver_.*function)(arguments...);
    driver_.cuThreadExchangeStreamCaptureMode(&mode);
    CUcontext popped = nullptr;
    driver_.cuCtxPopCurrent(&popped);
    return result;
  }

  absl::Status Check(CUresult result, const char* call) const {
    return result == CUDA_SUCCESS ? absl::OkStatus() : Error(result, call);
  }

  // The id of the graph capture that `stream` is in, or 0.
  uint64_t CaptureOf(CUstream stream) const;

  // Stands for the id when a capture has been ruined, or when it is another
  // stream's and only keeps the legacy stream from being used.
  static constexpr uint64_t kBlockedByCapture = UINT64_MAX;

  // An event may be returned while it is pending: waits that are already queued
  // keep what it stood for.
  absl::StatusOr<CUevent> TakeEvent();
  void ReturnEvent(CUevent event);

  // A gate starts shut. Open is called once for each, from any thread.
  absl::StatusOr<Gate> TakeGate();
  void Open(const Gate& gate);

  // See core/device/combination.h. The first call loads it, which may wait for
  // the GPU.
  absl::StatusOr<CUfunction> CombineKernel();

  // Keeps `object` until exit.
  void KeepForGood(std::shared_ptr<void> object);

  // Runs the callbacks of this GPU's futures.
  Executor& callbacks() { return callbacks_; }
  Poller& poller() { return poller_; }

 private:
  // As many callbacks as this may block at once without holding up others.
  static constexpr int kMaxCallbackThreads = 64;

  Context(const Driver& driver, int index, CUdevice device, CUcontext handle)
      : driver_(driver), index_(index), device_(device), handle_(handle) {}

  absl::Status Error(CUresult result, const char* call) const;

  const Driver& driver_;
  const int index_;
  const CUdevice device_;
  CUctx_st* const handle_;
  ThreadPool callbacks_{kMaxCallbackThreads};
  Poller poller_;
  std::atomic<CUfunction> combine_kernel_ = nullptr;

  Mutex mutex_;  // Never held during a call to the driver.
  std::vector<CUevent> spare_events_ ABSL_GUARDED_BY(mutex_);
  std::vector<Gate> spare_gates_ ABSL_GUARDED_BY(mutex_);
  std::vector<std::shared_ptr<void>> kept_ ABSL_GUARDED_BY(mutex_);
};

}  // namespace tandem::cuda

#endif  // TANDEM_CORE_CUDA_DRIVER_CONTEXT_H_
