#ifndef TANDEM_CORE_CUDA_STREAM_EVENT_STATE_H_
#define TANDEM_CORE_CUDA_STREAM_EVENT_STATE_H_

#include <cstdint>
#include <optional>

#include "absl/status/status.h"
#include "tandem/core/cuda/driver/context.h"
#include "tandem/core/device.h"
#include "tandem/core/threading/mutex.h"

namespace tandem::cuda {

// The state behind an Event on a GPU: a pooled CUDA event, which whoever asks
// about the future polls. One that nobody asks about costs nothing more.
//
// An event cannot be recorded from a host function, and cannot be queried if it
// was recorded during a graph capture. Then it is recorded later, when it can
// be. That covers more work than was asked for, and never less.
//
// Thread-safe.
class EventState final : public internal::ValueState<void> {
 public:
  // Marks the end of the work on `stream`, which `owner` keeps valid. One that
  // is `watched` is polled even if nobody asks about it.
  static Event Record(Context& context, CUstream stream,
                      internal::StreamImpl& owner, bool watched);

  void Poll() override;

  // Makes a stream that is in the capture `capture`, or with 0 in none, wait
  // for this. Returns false if the GPU cannot do so with an event.
  bool OrderBefore(Context& context, CUstream stream, uint64_t capture);

 private:
  EventState(Context& context, CUstream stream)
      : context_(context), stream_(stream) {}
  ~EventState() override;

  void Drive(Deadline deadline) override;
  void OnCallbackAdded() override;

  // These return the outcome, once there is one.
  std::optional<absl::Status> Step() ABSL_EXCLUSIVE_LOCKS_REQUIRED(mutex_);
  std::optional<absl::Status> TryToRecord()
      ABSL_EXCLUSIVE_LOCKS_REQUIRED(mutex_);

  Context& context_;
  CUstream_st* const stream_;

  Mutex mutex_;
  CUevent event_ ABSL_GUARDED_BY(mutex_) = nullptr;
  Ref<internal::StreamImpl> owner_
      ABSL_GUARDED_BY(mutex_);  // Until it is final.
  // Whether the event has yet to be recorded outside any capture.
  bool unrecorded_ ABSL_GUARDED_BY(mutex_) = true;
  // The capture in which it was recorded, or 0.
  uint64_t capture_ ABSL_GUARDED_BY(mutex_) = 0;
};

}  // namespace tandem::cuda

#endif  // TANDEM_CORE_CUDA_STREAM_EVENT_STATE_H_
