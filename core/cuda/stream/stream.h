#ifndef TANDEM_CORE_CUDA_STREAM_STREAM_H_
#define TANDEM_CORE_CUDA_STREAM_STREAM_H_

#include <atomic>
#include <cstddef>
#include <cstdint>
#include <utility>

#include "absl/status/status.h"
#include "tandem/core/cuda/driver/context.h"
#include "tandem/core/device.h"
#include "tandem/core/fork/fork.h"
#include "tandem/core/threading/mutex.h"

namespace tandem::cuda {

class EventState;

// The implementation of a Stream on a GPU. Each operation is queued with the
// driver at once, on the calling thread, and its future is an event recorded
// just after it (see EventState). Only the future of a host function is set by
// the function's own return.
//
// Thread-safe.
class GpuStream final : public internal::StreamImpl {
 public:
  // Wraps `handle`. When the last reference drops, the CUDA stream is destroyed
  // if it is `owned`, and `on_release` is run on a callback thread.
  GpuStream(Context& context, CUstream handle, bool owned,
            Task on_release = nullptr);
  ~GpuStream() override;

  Context& context() const { return context_; }

  // Returns the CUDA stream. Call AllowCapture before it leaves this library.
  CUstream handle() const { return handle_; }

  // Notes that the stream may be in a graph capture at any time from now on.
  void AllowCapture() { may_capture_.store(true); }

  // Returns Context::CaptureIdOf this stream. Makes no call to the driver if
  // the stream cannot be capturing.
  uint64_t CaptureId() const {
    return may_capture_.load() ? context_.CaptureIdOf(handle_) : 0;
  }

  // Records the lazy event, if there is one. Record and the waits call this
  // first, so that the event does not cover one of Tandem's waits, which may
  // last for any time.
  void RecordLazyEvent();

  // Stops handing out the lazy event, and returns it, or null if there is none.
  // With `only`, it does so only if that is the event.
  Ref<EventState> TakeLazyEvent(const EventState* only = nullptr);

  Future<> Enqueue(HostFunction function) override;
  Future<> Copy(void* to, const void* from, size_t bytes) override;
  Future<> CopyStrided(void* to, ptrdiff_t to_pitch, const void* from,
                       ptrdiff_t from_pitch, size_t bytes,
                       size_t count) override;
  Future<> Fill(void* to, uint8_t value, size_t bytes) override;
  absl::Status Combine(const internal::CombineParams& params) override;
  Event Record() override;
  Event RecordLazily() override;
  void Wait(Ref<internal::FutureState> state) override;
  bool TryWait(Ref<internal::FutureState> state) override;
  absl::Status Synchronize() override;
  bool IsCapturing() override { return CaptureId() != 0; }

 private:
  struct HostCall;
  class HostCallSlot;

  void Destroy() override;

  // Returns the future of an operation, given the status of queueing it: an
  // event after the operation, or that error, which is also noted for
  // Synchronize.
  Future<> FutureOf(const absl::Status& queued);

  // Keeps `status` for Synchronize, if it is the first error since the last
  // one.
  void NoteError(const absl::Status& status);

  // Makes the stream wait for a WaitFlag that a callback of `state` sets.
  // Returns false if that wait could not be queued.
  bool WaitOnFlag(internal::FutureState& state);

  Context& context_;
  CUstream_st* const handle_;
  const bool owned_;
  // False while no other code has the handle and the stream has never joined a
  // capture, since nothing can then make it capture.
  std::atomic<bool> may_capture_;
  Task on_release_;
  ForkSafeMutex mutex_;
  // The first error of queued work since the last Synchronize.
  absl::Status first_error_ ABSL_GUARDED_BY(mutex_);
  // What RecordLazily returns, until its recording begins. The event and the
  // stream hold each other until then, so its users must poll it in the end.
  Ref<EventState> lazy_event_ ABSL_GUARDED_BY(mutex_);
};

}  // namespace tandem::cuda

#endif  // TANDEM_CORE_CUDA_STREAM_STREAM_H_
