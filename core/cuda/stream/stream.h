#ifndef TANDEM_CORE_CUDA_STREAM_STREAM_H_
#define TANDEM_CORE_CUDA_STREAM_STREAM_H_

#include <cstddef>
#include <cstdint>
#include <utility>

#include "absl/status/status.h"
#include "tandem/core/cuda/driver/context.h"
#include "tandem/core/device.h"
#include "tandem/core/threading/mutex.h"

namespace tandem::cuda {

// A CUDA stream behind a Stream.
class GpuStream final : public internal::StreamImpl {
 public:
  GpuStream(Context& context, CUstream handle, bool owned,
            Task on_release = nullptr)
      : context_(context),
        handle_(handle),
        owned_(owned),
        on_release_(std::move(on_release)) {}

  CUstream handle() const { return handle_; }

  Future<> Enqueue(HostFunction function) override;
  Future<> Copy(void* to, const void* from, size_t bytes) override;
  Future<> CopyPieces(void* to, ptrdiff_t to_pitch, const void* from,
                      ptrdiff_t from_pitch, size_t bytes,
                      size_t count) override;
  Future<> Fill(void* to, uint8_t value, size_t bytes) override;
  absl::Status Combine(const internal::Combination& whole) override;
  Event Record() override;
  void Wait(Ref<internal::FutureState> state) override;
  absl::Status Synchronize() override;
  bool IsCapturing() override { return context_.CaptureOf(handle_) != 0; }

 private:
  struct HostCall;
  class Ticket;

  void Destroy() override;

  // The future of work that was queued with that result.
  Future<> FutureOf(const absl::Status& queued);
  void NoteError(const absl::Status& status);
  bool WaitAtGate(internal::FutureState& state);

  Context& context_;
  CUstream_st* const handle_;
  const bool owned_;
  Task on_release_;
  Mutex mutex_;
  absl::Status first_error_ ABSL_GUARDED_BY(mutex_);
};

}  // namespace tandem::cuda

#endif  // TANDEM_CORE_CUDA_STREAM_STREAM_H_
