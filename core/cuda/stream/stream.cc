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

Future<> GpuStream::Enqueue(HostFunction function) {
  if (IsCapturing()) {
    return FutureOf(FailedPrecondition(
        "Enqueue: the stream is capturing a graph, which would call the "
        "function more than once"));
  }
  Promise<> promise;
  Future<> future = promise.future();
  auto call = std::make_unique<HostCall>(
      Ref<GpuStream>::Share(this), std::move(function), std::move(promise));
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
  // This callback keeps the slot alive until the stream has passed the
  // function. If the call is still in the slot by then, there has been a fault.
  Record().OnReady([slot, &context = context_](const absl::Status& status) {
    if (const std::unique_ptr<HostCall> abandoned = slot->Take()) {
      // The driver's thread may be just about to use its pointer to the slot.
      context.KeepUntilExit(slot);
      abandoned->promise.Set(status);
    }
  });
  return future;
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
  // An event keeps its stream alive until a poll finds it final. The owner of a
  // wrapped stream may be waiting for `on_release_`, so such events are always
  // polled.
  return EventState::Record(*this,
                            /*always_poll=*/on_release_ != nullptr);
}

void GpuStream::Wait(Ref<internal::FutureState> state) {
  if (HostFunctionScope::active()) {
    return NoteError(
        FailedPrecondition("WaitOn: a host function on a GPU may not call it"));
  }
  // Prefer a CUDA event, then a flag that the host sets, and last a wait on
  // this thread.
  const uint64_t capture_id = CaptureId();
  internal::FutureState& awaited = *state;
  if (auto* event = dynamic_cast<EventState*>(&awaited);
      event != nullptr && event->MakeStreamWait(*this, capture_id)) {
    return;
  }
  if (capture_id == 0 && WaitOnFlag(awaited)) return;
  // The GPU cannot wait, so the host must.
  awaited.Await(Deadline::Never());
}

// Queueing a host function that blocks would be simpler, but would hold up the
// host functions of other streams, which may share its thread.
bool GpuStream::WaitOnFlag(internal::FutureState& state) {
  const absl::StatusOr<WaitFlag> flag = context_.TakeFlag();
  if (!flag.ok()) return false;
  const CUresult result =
      context_.Call(&Driver::cuStreamWaitValue32, handle_, flag->address,
                    flag->set_value, CU_STREAM_WAIT_VALUE_GEQ);
  state.AddCallback(
      [&context = context_, flag = *flag] { context.SetFlag(flag); });
  return result == CUDA_SUCCESS;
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
