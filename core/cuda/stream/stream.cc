#include "tandem/core/cuda/stream/stream.h"

#include <algorithm>
#include <atomic>
#include <memory>
#include <utility>

#include "tandem/core/async/user_code.h"
#include "tandem/core/cuda/stream/event_state.h"
#include "tandem/core/device/combine_kernel.h"
#include "tandem/core/status.h"

namespace tandem::cuda {
namespace {

// The state of the future of a host function. The function's return finalises
// it, but a GPU's stream waits for the event behind the function instead.
class HostCallState final : public internal::ValueState<void> {
 public:
  HostCallState() { set_awaits_library(true); }

  // Call it before the future is handed out.
  void set_end(Event end) { end_ = std::move(end); }

  bool OrderOnDevice(const Stream& stream) override {
    if (stream.device().kind() != DeviceKind::kCuda) return false;
    end_.WaitOn(stream);
    return true;
  }

 private:
  Event end_;
};

}  // namespace

// A function given to Enqueue, with the promise of its result.
struct GpuStream::HostCall {
  // Calls the function and sets the promise. Runs on a thread of the driver.
  static void Run(std::unique_ptr<HostCall> call) {
    Executor& callbacks = call->stream->context_.callbacks();
    const HostFunctionScope scope(callbacks);
    const absl::Status status = CatchExceptions(std::ref(call->function));
    call->stream->NoteError(status);
    call->promise.Set(status);
    // Destroy the function on another thread, since the destructors of what it
    // captured may call CUDA.
    callbacks.Execute([call = std::move(call)] {});
  }

  Ref<GpuStream> stream;
  HostFunction function;
  Promise<> promise;
};

// Holds a HostCall until one of two threads takes it. Normally that is the
// driver's thread, which runs it. After a fault the driver runs no more host
// functions, so the callback of an event behind it takes the call instead, and
// fails its promise.
class GpuStream::HostCallSlot {
 public:
  explicit HostCallSlot(std::unique_ptr<HostCall> call)
      : call_(call.release()) {}

  // Returns the call the first time, and null afterwards. Thread-safe.
  std::unique_ptr<HostCall> Take() {
    return std::unique_ptr<HostCall>(call_.exchange(nullptr));
  }

 private:
  std::atomic<HostCall*> call_;
};

GpuStream::GpuStream(Context& context, CUstream handle, bool owned,
                     Task on_release)
    : context_(context),
      handle_(handle),
      owned_(owned),
      may_capture_(!owned),
      on_release_(std::move(on_release)) {}

GpuStream::~GpuStream() = default;

Future<> GpuStream::Enqueue(HostFunction function) {
  if (IsCapturing()) {
    return FutureOf(FailedPrecondition(
        "Enqueue: the stream is capturing a graph, which would call the "
        "function more than once"));
  }
  const auto state = MakeRef<HostCallState>();
  auto call = std::make_unique<HostCall>(Ref<GpuStream>::Share(this),
                                         std::move(function), Promise<>(state));
  const auto slot = std::make_shared<HostCallSlot>(std::move(call));
  const CUhostFn run = [](void* argument) {
    if (auto taken = static_cast<HostCallSlot*>(argument)->Take()) {
      HostCall::Run(std::move(taken));
    }
  };
  const absl::Status queued =
      TANDEM_CUDA_CALL(context_, cuLaunchHostFunc, handle_, run, slot.get());
  if (!queued.ok()) {
    slot->Take();
    return FutureOf(queued);
  }
  const Event end = Record();
  state->set_end(end);
  // This callback keeps the slot alive until the stream has passed the
  // function. If the call is still in the slot by then, there has been a fault.
  end.OnReady([slot, &context = context_](const absl::Status& status) {
    if (const std::unique_ptr<HostCall> abandoned = slot->Take()) {
      // The driver's thread may be just about to use its pointer to the slot.
      context.KeepUntilExit(slot);
      abandoned->promise.Set(status);
    }
  });
  return Future<>::FromState(state);
}

Future<> GpuStream::Copy(void* to, const void* from, size_t bytes) {
  return FutureOf(TANDEM_CUDA_CALL(context_, cuMemcpyAsync, ToDevicePointer(to),
                                   ToDevicePointer(from), bytes, handle_));
}

Future<> GpuStream::CopyStrided(void* to, ptrdiff_t to_pitch, const void* from,
                                ptrdiff_t from_pitch, size_t bytes,
                                size_t count) {
  const auto is_pitch = [&](ptrdiff_t pitch) {
    return std::cmp_greater_equal(pitch, bytes) && pitch <= INT32_MAX;
  };
  const CUDA_MEMCPY2D copy = {.srcMemoryType = CU_MEMORYTYPE_UNIFIED,
                              .srcDevice = ToDevicePointer(from),
                              .srcPitch = static_cast<size_t>(from_pitch),
                              .dstMemoryType = CU_MEMORYTYPE_UNIFIED,
                              .dstDevice = ToDevicePointer(to),
                              .dstPitch = static_cast<size_t>(to_pitch),
                              .WidthInBytes = bytes,
                              .Height = count};
  // Try a single 2D copy. The driver may refuse any pitch that it did not
  // choose itself, so fall back to one copy for each piece.
  if (is_pitch(to_pitch) && is_pitch(from_pitch) &&
      context_.Call(&Driver::cuMemcpy2DAsync, &copy, handle_) == CUDA_SUCCESS) {
    return Record();
  }
  return StreamImpl::CopyStrided(to, to_pitch, from, from_pitch, bytes, count);
}

Future<> GpuStream::Fill(void* to, uint8_t value, size_t bytes) {
  return FutureOf(TANDEM_CUDA_CALL(context_, cuMemsetD8Async,
                                   ToDevicePointer(to), value, bytes, handle_));
}

absl::Status GpuStream::Combine(const internal::CombineParams& params) {
  constexpr int64_t kThreads = 256;
  // Beyond this many blocks, each thread computes several elements.
  constexpr int64_t kMaxBlocks = 1 << 16;
  TANDEM_ASSIGN_OR_RETURN(CUfunc_st* const kernel, context_.CombineKernel());
  const int64_t blocks =
      std::min((params.count + kThreads - 1) / kThreads, kMaxBlocks);
  void* parameter = const_cast<internal::CombineParams*>(&params);
  return TANDEM_CUDA_CALL(context_, cuLaunchKernel, kernel, blocks, 1, 1,
                          kThreads, 1, 1, 0, handle_, &parameter, nullptr);
}

Event GpuStream::Record() {
  RecordLazyEvent();
  // An event keeps its stream alive until a poll finds it final. The owner of a
  // wrapped stream may be waiting for `on_release_`, so such events are always
  // polled.
  return EventState::Record(*this,
                            /*always_poll=*/on_release_ != nullptr);
}

Event GpuStream::RecordLazily() {
  // The owner of a wrapped stream may destroy it, or wait for `on_release_`, as
  // soon as its work is done. So its event is recorded at once, and is polled
  // as in Record.
  if (!owned_ && (handle_ != CU_STREAM_LEGACY || on_release_)) {
    const Ref<EventState> event = EventState::NewLazy(*this);
    event->RecordNow();
    if (on_release_) context_.poller().Watch(event, handle_);
    return Event::FromState(event);
  }
  const MutexLock lock(mutex_);
  if (!lazy_event_) lazy_event_ = EventState::NewLazy(*this);
  return Event::FromState(lazy_event_);
}

Ref<EventState> GpuStream::TakeLazyEvent(const EventState* only) {
  const MutexLock lock(mutex_);
  if (only != nullptr && only != lazy_event_.get()) return nullptr;
  return std::exchange(lazy_event_, nullptr);
}

void GpuStream::RecordLazyEvent() {
  if (HostFunctionScope::active()) return;
  if (const Ref<EventState> event = TakeLazyEvent()) event->RecordNow();
}

bool GpuStream::TryWait(Ref<internal::FutureState> state) {
  if (HostFunctionScope::active()) {
    NoteError(
        FailedPrecondition("WaitOn: a host function on a GPU may not call it"));
    return true;
  }
  RecordLazyEvent();
  auto* const event = dynamic_cast<EventState*>(state.get());
  return event != nullptr && event->MakeStreamWait(*this, CaptureId());
}

void GpuStream::Wait(Ref<internal::FutureState> state) {
  if (TryWait(state)) return;
  // What is left has no CUDA event. If only the program's own code completes
  // it, that may be this very thread, which therefore must not block.
  if (!state->awaits_library() && !IsCapturing() && WaitOnFlag(*state)) return;
  state->Await(Deadline::Never());
}

// Queueing a host function that blocks would be simpler, but would hold up the
// host functions of other streams, which may share its thread.
bool GpuStream::WaitOnFlag(internal::FutureState& state) {
  const absl::StatusOr<WaitFlag> flag = context_.TakeFlag();
  if (!flag.ok()) return false;
  // Add the callback first. Once the wait is queued, another thread may block
  // the driver, and so this thread, until the flag is set.
  state.AddCallback(
      [&context = context_, flag = *flag] { context.SetFlag(flag); });
  return context_.Call(&Driver::cuStreamWaitValue32, handle_, flag->address,
                       flag->set_value,
                       CU_STREAM_WAIT_VALUE_GEQ) == CUDA_SUCCESS;
}

absl::Status GpuStream::Synchronize() {
  if (HostFunctionScope::active() || IsCapturing()) {
    return FailedPrecondition("Synchronize: %s",
                              HostFunctionScope::active()
                                  ? "a host function on a GPU may not wait"
                                  : "the stream is capturing a graph");
  }
  // Unlike cuStreamSynchronize, which may spin, this wait sleeps.
  NoteError(Record().Wait());
  const MutexLock lock(mutex_);
  return std::exchange(first_error_, absl::OkStatus());
}

void GpuStream::Destroy() {
  if (HostFunctionScope::active()) {
    return context_.callbacks().Execute([this] { Destroy(); });
  }
  // The driver still finishes the work that is queued on a destroyed stream.
  if (owned_) context_.Call(&Driver::cuStreamDestroy, handle_);
  // Run the user's function elsewhere: the caller may hold an allocator's lock.
  if (on_release_) context_.callbacks().Execute(std::move(on_release_));
  delete this;
}

Future<> GpuStream::FutureOf(const absl::Status& queued) {
  if (queued.ok()) return Record();
  NoteError(queued);
  return Future<>(queued);
}

void GpuStream::NoteError(const absl::Status& status) {
  if (status.ok()) return;
  const MutexLock lock(mutex_);
  first_error_.Update(status);
}

}  // namespace tandem::cuda
