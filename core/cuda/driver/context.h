// Context, through which every call to the CUDA driver for one GPU is made.

#ifndef TANDEM_CORE_CUDA_DRIVER_CONTEXT_H_
#define TANDEM_CORE_CUDA_DRIVER_CONTEXT_H_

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
#include "tandem/core/fork/fork.h"
#include "tandem/core/threading/mutex.h"

// Calls the driver's `function` through Context::Call, and turns its result
// into a Status that names the function.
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

// A word of pinned memory by which the host holds up a stream. The stream
// waits, with cuStreamWaitValue32, until the word is at least `set_value`,
// which Context::SetFlag stores there.
struct WaitFlag {
  uint32_t* word;
  CUdeviceptr address;  // The GPU's address for `word`.
  uint32_t set_value;
};

// The primary context of one GPU, and what its streams share: pools of events
// and flags, the kernel, the poller, and the threads that run callbacks. A
// Context is never destroyed, so other objects hold plain references to it.
//
// Thread-safe.
class Context {
 public:
  // Retains the primary context of the GPU with the ordinal `index`, loads the
  // kernel and pins the first flags, which may wait for the GPU. Succeeds even
  // if the kernel cannot be loaded.
  static absl::StatusOr<std::unique_ptr<Context>> Open(const Driver& driver,
                                                       int index);

  int index() const { return index_; }
  std::string name() const;
  CUdevice device() const { return device_; }
  CUcontext handle() const { return handle_; }

  // Calls a function of the driver with this context current, and then restores
  // the thread's context. The call is made in the relaxed capture mode, so it
  // does not invalidate a graph capture on another stream.
  //
  // CUDA forbids every call inside a host function, and in a child made by
  // fork. There this makes none, and returns CUDA_ERROR_NOT_PERMITTED.
  template <typename F, typename... Args>
  CUresult Call(F Driver::* function, Args... arguments) const {
    if (!MayCallDriver()) return CUDA_ERROR_NOT_PERMITTED;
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

  // Does as Call with fewer calls to the driver, for a function that CUDA
  // allows in every capture mode, such as cuEventRecord.
  template <typename F, typename... Args>
  CUresult CallCaptureSafe(F Driver::* function, Args... arguments) const {
    if (!MayCallDriver()) return CUDA_ERROR_NOT_PERMITTED;
    CUcontext current = nullptr;
    driver_.cuCtxGetCurrent(&current);
    if (current == handle_) return (driver_.*function)(arguments...);
    if (const CUresult pushed = driver_.cuCtxPushCurrent(handle_);
        pushed != CUDA_SUCCESS) {
      return pushed;
    }
    const CUresult result = (driver_.*function)(arguments...);
    driver_.cuCtxPopCurrent(&current);
    return result;
  }

  // Turns the result of the driver function named `call` into a Status.
  absl::Status Check(CUresult result, const char* call) const {
    return result == CUDA_SUCCESS ? absl::OkStatus() : Error(result, call);
  }

  // Returns the id of the graph capture that `stream` is in, 0 if it is in
  // none, or kBlockedByCapture.
  uint64_t CaptureIdOf(CUstream stream) const;

  // What CaptureIdOf returns for a stream that can neither run nor capture
  // work: its capture has been invalidated, or it is the legacy stream and a
  // blocking stream is capturing.
  static constexpr uint64_t kBlockedByCapture = UINT64_MAX;

  // Returns an event from the pool, or a new one if the pool is empty.
  absl::StatusOr<CUevent> TakeEvent();

  // Puts `event` back in the pool. It may still be pending: recording it again
  // does not affect the waits that are already queued for it.
  void ReturnEvent(CUevent event);

  // Returns a flag that is not set, from a pool that grows a page at a time.
  absl::StatusOr<WaitFlag> TakeFlag();

  // Sets `flag`, which releases the stream that waits for it, and puts it back
  // in the pool. Call it once for each TakeFlag. It makes no call to the
  // driver, so any thread may.
  void SetFlag(const WaitFlag& flag);

  // Returns the kernel of core/device/combine_kernel.h, or the error that Open
  // met in loading it.
  absl::StatusOr<CUfunction> CombineKernel() const { return combine_kernel_; }

  // Keeps `object` alive until the process exits, for something that the driver
  // may still point to.
  void KeepUntilExit(std::shared_ptr<void> object);

  // Returns the threads that run the callbacks of this GPU's futures.
  Executor& callbacks() { return callbacks_; }

  Poller& poller() { return poller_; }

 private:
  // How many callbacks may block at once before they hold up others.
  static constexpr int kMaxCallbackThreads = 64;

  Context(const Driver& driver, int index, CUdevice device, CUcontext handle)
      : driver_(driver), index_(index), device_(device), handle_(handle) {}

  bool MayCallDriver() const {
    return !HostFunctionScope::active() && !driver_.stamp.inherited();
  }

  // Returns the error for a failed call, with this GPU's name in its message.
  absl::Status Error(CUresult result, const char* call) const;

  // Has the driver compile the kernel's PTX, and load the result onto the GPU.
  absl::StatusOr<CUfunction> LoadCombineKernel() const;

  const Driver& driver_;
  const int index_;
  const CUdevice device_;
  CUctx_st* const handle_;
  ThreadPool callbacks_{kMaxCallbackThreads};
  Poller poller_;
  absl::StatusOr<CUfunction> combine_kernel_;  // Set only by Open.

  ForkSafeMutex mutex_;  // Never held during a call to the driver.
  std::vector<CUevent> spare_events_ ABSL_GUARDED_BY(mutex_);
  std::vector<WaitFlag> spare_flags_ ABSL_GUARDED_BY(mutex_);
  std::vector<std::shared_ptr<void>> kept_until_exit_ ABSL_GUARDED_BY(mutex_);
};

}  // namespace tandem::cuda

#endif  // TANDEM_CORE_CUDA_DRIVER_CONTEXT_H_
