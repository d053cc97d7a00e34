#include "tandem/core/cuda/stream/stream.h"

#include <algorithm>
#include <atomic>
#include <memory>
#include <utility>

#include "tandem/core/async/user_code.h"
#include "tandem/core/cuda/stream/event_state.h"
#include "tandem/core/device/combination.h"
#include "tandem/core/status.h"

namespace tandem::cuda {

struct GpuStream::HostCall {
  // Runs on a thread of the driver.
  static void Run(std::unique_ptr<HostCall> call) {
    Executor& callbacks = call->stream->context_.callbacks();
    const HostFunctionScope scope(callbacks);
    const absl::Status status = CatchExceptions(std::ref(call->function));
    call->stream->NoteError(status);
    call->promise.Set(status);
    // What the function captured may call CUDA when it is destroyed.
    callbacks.Execute([call = std::move(call)] {});
  }

  Ref<GpuStream> stream;
  HostFunction function;
  Promise<> promise;
};

// Gives a HostCall to the first who asks: the driver, to run it, or the poller,
// which has seen a fault after which the driver runs nothing.
class GpuStream::Ticket {
 public:
  explicit Ticket(std::unique_ptr<HostCall> call) : call_(call.release()) {}

  std::unique_ptr<HostCall> Redeem() {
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
  const auto ticket = std::make_shared<Ticket>(std::move(call));
  const CUhostFn run = [](void* argument) {
    if (auto redeemed = static_cast<Ticket*>(argument)->Redeem()) {
      HostCall::Run(std::move(redeemed));
    }
  };
  const absl::Status queued =
      TANDEM_CUDA_CALL(context_, cuLaunchHostFunc, handle_, run, ticket.get());
  if (!queued.ok()) {
    ticket->Redeem();
    return FutureOf(queued);
  }
  Record().OnReady([ticket, &context = context_](const absl::Status& status) {
    if (const std::unique_ptr<HostCall> abandoned = ticket->Redeem()) {
      // The driver may have been just about to ask.
      context.KeepForGood(ticket);
      abandoned->promise.Set(status);
    }
  });
  return future;
}

Future<> GpuStream::Copy(void* to, const void* from, size_t bytes) {
  return FutureOf(TANDEM_CUDA_CALL(context_, cuMemcpyAsync, ToDevicePointer(to),
                                   ToDevicePointer(from), bytes, handle_));
}

Future<> GpuStream::CopyPieces(void* to, ptrdiff_t to_pitch, const void* from,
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
  // The driver may refuse any pitch that it did not choose itself.
  if (is_pitch(to_pitch) && is_pitch(from_pitch) &&
      context_.Call(&Driver::cuMemcpy2DAsync, &copy, handle_) == CUDA_SUCCESS) {
    return Record();
  }
  return StreamImpl::CopyPieces(to, to_pitch, from, from_pitch, bytes, count);
}

Future<> GpuStream::Fill(void* to, uint8_t value, size_t bytes) {
  return FutureOf(TANDEM_CUDA_CALL(context_, cuMemsetD8Async,
                                   ToDevicePointer(to), value, bytes, handle_));
}

absl::Status GpuStream::Combine(const internal::Combination& whole) {
  constexpr int64_t kThreads = 256;
  constexpr int64_t kMaxBlocks = 1 << 16;  // Threads loop over the rest.
  TANDEM_ASSIGN_OR_RETURN(CUfunc_st* const kernel, context_.CombineKernel());
  const int64_t blocks =
      std::min((whole.count + kThreads - 1) / kThreads, kMaxBlocks);
  void* parameter = const_cast<internal::Combination*>(&whole);
  return TANDEM_CUDA_CALL(context_, cuLaunchKernel, kernel, blocks, 1, 1,
                          kThreads, 1, 1, 0, handle_, &parameter, nullptr);
}

Event GpuStream::Record() {
  // An event holds its stream until it is seen to be final, and the stream's
  // lender may be waiting for that.
  return EventState::Record(context_, handle_, *this,
                            /*watched=*/on_release_ != nullptr);
}

void GpuStream::Wait(Ref<internal::FutureState> state) {
  if (HostFunctionScope::active()) {
    return NoteError(
        FailedPrecondition("WaitOn: a host function on a GPU may not call it"));
  }
  const uint64_t capture = context_.CaptureOf(handle_);
  internal::FutureState& awaited = *state;
  if (auto* marker = dynamic_cast<EventState*>(&awaited);
      marker != nullptr && marker->OrderBefore(context_, handle_, capture)) {
    return;
  }
  if (capture == 0 && WaitAtGate(awaited)) return;
  // The GPU cannot wait, so the host must.
  awaited.Await(Deadline::Never());
}

// A host function that blocked would hold up those of other streams.
bool GpuStream::WaitAtGate(internal::FutureState& state) {
  const absl::StatusOr<Gate> gate = context_.TakeGate();
  if (!gate.ok()) return false;
  const CUresult result =
      context_.Call(&Driver::cuStreamWaitValue32, handle_, gate->address,
                    gate->open_value, CU_STREAM_WAIT_VALUE_GEQ);
  state.AddCallback(
      [&context = context_, gate = *gate] { context.Open(gate); });
  return result == CUDA_SUCCESS;
}

absl::Status GpuStream::Synchronize() {
  if (HostFunctionScope::active() || IsCapturing()) {
    return FailedPrecondition("Synchronize: %s",
                              HostFunctionScope::active()
                                  ? "a host function on a GPU may not wait"
                                  : "the stream is capturing a graph");
  }
  // Unlike cuStreamSynchronize, this sleeps.
  NoteError(Record().Wait());
  const MutexLock lock(mutex_);
  return std::exchange(first_error_, absl::OkStatus());
}

void GpuStream::Destroy() {
  if (HostFunctionScope::active()) {
    return context_.callbacks().Execute([this] { Destroy(); });
  }
  // The driver lets the queued work finish.
  if (owned_) context_.Call(&Driver::cuStreamDestroy, handle_);
  // The caller may hold an allocator's lock.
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
