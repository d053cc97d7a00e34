// NVIDIA GPUs as Devices. See docs/guides/devices.md.
//
// Tandem uses each GPU's primary context, as the CUDA runtime does, so memory
// and streams pass freely between the two. No call changes the calling thread's
// current device or its last error.

#ifndef TANDEM_CORE_CUDA_CUDA_H_
#define TANDEM_CORE_CUDA_CUDA_H_

#include "absl/status/statusor.h"
#include "tandem/core/device.h"
#include "tandem/core/executor.h"

// What cudaStream_t and CUstream point to.
struct CUstream_st;  // NOLINT(readability-identifier-naming)

namespace tandem::cuda {

// Returns the number of GPUs. If there is no usable driver, returns Unavailable
// with the reason.
absl::StatusOr<int> DeviceCount();

// Returns the GPU with the ordinal `index`, whose default stream is
// cudaStreamLegacy. Like the context behind it, there is one Device for each
// GPU, and it lasts until the process exits. The first call for a GPU loads
// Tandem's kernel, which may wait for the work that is queued on that GPU.
absl::StatusOr<Device> OpenDevice(int index);

// Wraps a CUDA stream of your own on `device`. Handles, blocks and unfinished
// futures may all refer to the stream, so keep it alive until `on_release` is
// called. That function runs once, on a thread of the library, and may destroy
// the stream. It is never called if WrapStream fails.
//
// Null and cudaStreamPerThread are refused, since the stream that they mean
// depends on the caller. For the null stream, use the device's default one.
absl::StatusOr<Stream> WrapStream(const Device& device, CUstream_st* stream,
                                  Task on_release = nullptr);

// Returns the cudaStream_t behind `stream`, on which to launch kernels, or null
// if `stream` is not on a GPU.
CUstream_st* NativeStream(const Stream& stream);

}  // namespace tandem::cuda

#endif  // TANDEM_CORE_CUDA_CUDA_H_
