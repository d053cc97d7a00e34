#ifndef TANDEM_CORE_CUDA_STREAM_EVENT_STATE_H_
#define TANDEM_CORE_CUDA_STREAM_EVENT_STATE_H_

#include <cstdint>
#include <optional>

#include "absl/status/status.h"
#include "tandem/core/cuda/driver/context.h"
#include "tandem/core/cuda/stream/stream.h"
#include "tandem/core/device.h"
#include "tandem/core/threading/mutex.h"

namespace tandem::cuda {

// The state behind an Event on a GPU: a CUDA event from the context's pool.
// Whichever thread asks about the future queries that event; if a callback is
// added, the context's Poller does. An event that nobody asks about normally
// costs no query at all.
//
// A CUDA event cannot be recorded from a host function, and cannot be queried
// if it was recorded during a graph capture. In both cases a later poll records
// it, once that is possible. A lazy event starts unrecorded by choice. Such
// events cover more work than was asked for, and never less. The states are:
//
//   needs_recording_  capture_id_
//   true              0                  not recorded, or to be recorded again
//   true              a capture's id     recorded in that capture, whose
//                                        streams can wait for it
//   true              kBlockedByCapture  a capture prevents recording
//   false             0                  recorded, and can be queried
//
// Thread-safe. `mutex_` is held during calls to the driver, and during
// Finalize.
class EventState final : public internal::ValueState<void> {
 public:
  // Returns an event for the end of the work queued on `stream`. The event
  // holds a reference to `stream` until it is final. With `always_poll`, the
  // Poller watches it even if nobody asks about it.
  static Event Record(GpuStream& stream, bool always_poll);

  // Returns an event for GpuStream::RecordLazily, with no call to the driver.
  static Ref<EventState> NewLazy(GpuStream& stream);

  // Records a lazy event, unless that has been done or is not possible now.
  void RecordNow();

  void Poll() override;

  // Makes `stream` wait for this event on the GPU. `capture_id` is the
  // CaptureId of `stream`. Returns true if the wait was queued or none is
  // needed, and false if the caller must wait in another way.
  bool MakeStreamWait(GpuStream& stream, uint64_t capture_id);

 private:
  EventState(GpuStream& stream, bool is_lazy);
  ~EventState() override;

  // Polls the event until the future is final or `deadline` passes.
  void Drive(Deadline deadline) override;
  void OnCallbackAdded() override;

  // Records the event if that is still to be done, and queries it. Returns the
  // future's result, or nullopt while the event is pending.
  std::optional<absl::Status> QueryOutcome()
      ABSL_EXCLUSIVE_LOCKS_REQUIRED(mutex_);

  // Records the event, unless a capture prevents that, and updates the state.
  // Returns the error if the driver fails, and otherwise nullopt.
  std::optional<absl::Status> TryToRecord()
      ABSL_EXCLUSIVE_LOCKS_REQUIRED(mutex_);

  Context& context_;
  CUstream_st* const stream_;
  const bool is_lazy_;

  Mutex mutex_;
  CUevent event_ ABSL_GUARDED_BY(mutex_) = nullptr;
  // Keeps `stream_` valid until the future is final.
  Ref<GpuStream> stream_owner_ ABSL_GUARDED_BY(mutex_);
  // Whether the event has yet to be recorded outside any capture.
  bool needs_recording_ ABSL_GUARDED_BY(mutex_) = true;
  // The capture in which the event was recorded; see the table above.
  uint64_t capture_id_ ABSL_GUARDED_BY(mutex_) = 0;
};

}  // namespace tandem::cuda

#endif  // TANDEM_CORE_CUDA_STREAM_EVENT_STATE_H_
