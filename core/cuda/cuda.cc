#include "tandem/core/cuda/cuda.h"

#include <map>
#include <string>
#include <utility>

#include "tandem/core/cuda/driver/context.h"
#include "tandem/core/cuda/memory/memory.h"
#include "tandem/core/cuda/stream/stream.h"
#include "tandem/core/status.h"
#include "tandem/core/threading/mutex.h"

namespace tandem::cuda {
namespace {

// The implementation of a Device for one GPU. OpenDevice keeps each one until
// the process exits.
class Gpu final : public internal::DeviceImpl {
 public:
  explicit Gpu(std::unique_ptr<Context> context)
      : context_(std::move(context)), memory_(NewGpuMemory(*context_)) {}

  Context& context() const { return *context_; }

  DeviceKind kind() const override { return DeviceKind::kCuda; }
  int index() const override { return context_->index(); }
  std::string name() const override { return context_->name(); }
  internal::DeviceMemory* memory() override { return memory_.get(); }
  Ref<internal::StreamImpl> default_stream() override { return legacy_; }

  absl::StatusOr<Ref<internal::StreamImpl>> NewStream() override {
    CUstream stream = nullptr;
    TANDEM_RETURN_IF_ERROR(TANDEM_CUDA_CALL(*context_, cuStreamCreate, &stream,
                                            CU_STREAM_NON_BLOCKING));
    return Ref<internal::StreamImpl>(
        MakeRef<GpuStream>(*context_, stream, /*owned=*/true));
  }

 private:
  const std::unique_ptr<Context> context_;
  const std::unique_ptr<internal::DeviceMemory> memory_;
  const Ref<GpuStream> legacy_ =
      MakeRef<GpuStream>(*context_, CU_STREAM_LEGACY, /*owned=*/false);
};

}  // namespace

absl::StatusOr<int> DeviceCount() {
  TANDEM_ASSIGN_OR_RETURN(const Driver* driver, Driver::Load());
  return driver->device_count;
}

absl::StatusOr<Device> OpenDevice(int index) {
  TANDEM_ASSIGN_OR_RETURN(const Driver* driver, Driver::Load());
  if (index < 0 || index >= driver->device_count) {
    return InvalidArgument("there is no cuda:%d; this process sees %d GPUs",
                           index, driver->device_count);
  }
  // The GPUs opened so far, by ordinal. They are never destroyed, since CUDA
  // may not be called after main returns.
  struct OpenGpus {
    Mutex mutex;
    std::map<int, Ref<Gpu>> gpus ABSL_GUARDED_BY(mutex);
  };
  static OpenGpus& open_gpus = *new OpenGpus;
  const MutexLock lock(open_gpus.mutex);
  Ref<Gpu>& gpu = open_gpus.gpus[index];
  if (!gpu) {
    TANDEM_ASSIGN_OR_RETURN(auto context, Context::Open(*driver, index));
    gpu = MakeRef<Gpu>(std::move(context));
  }
  return Device(gpu);
}

absl::StatusOr<Stream> WrapStream(const Device& device, CUstream stream,
                                  Task on_release) {
  if (device.kind() != DeviceKind::kCuda) {
    return InvalidArgument("WrapStream: %s is not a GPU", device.name());
  }
  if (stream == nullptr || stream == CU_STREAM_PER_THREAD) {
    return InvalidArgument(
        "WrapStream: %s names different streams in different places; pass "
        "cudaStreamLegacy or a stream that was created",
        stream == nullptr ? "null" : "cudaStreamPerThread");
  }
  auto gpu = Ref<Gpu>::Share(static_cast<Gpu*>(device.impl()));
  Context& context = gpu->context();
  CUcontext stream_context = nullptr;
  TANDEM_RETURN_IF_ERROR(
      TANDEM_CUDA_CALL(context, cuStreamGetCtx, stream, &stream_context));
  if (stream_context != context.handle()) {
    return InvalidArgument(
        "WrapStream: the stream is not in the primary context of %s",
        device.name());
  }
  return Stream(std::move(gpu),
                MakeRef<GpuStream>(context, stream, /*owned=*/false,
                                   std::move(on_release)));
}

CUstream NativeStream(const Stream& stream) {
  auto* gpu_stream = dynamic_cast<GpuStream*>(stream.impl());
  if (gpu_stream == nullptr) return nullptr;
  gpu_stream->AllowCapture();
  // The caller may be about to launch a long kernel, or to begin a capture.
  gpu_stream->RecordLazyEvent();
  return gpu_stream->handle();
}

}  // namespace tandem::cuda
