// GPUs as Devices. docs/devices.md is the manual.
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

// How many GPUs there are. Unavailable, with the reason, if there is no usable
// driver.
absl::StatusOr<int> DeviceCount();

// The GPU with that ordinal, whose default stream is cudaStreamLegacy. Like the
// context behind it, there is one for each GPU, and it lasts until exit.
absl::StatusOr<Device> OpenDevice(int index);

// A stream of your own on `device`. Handles, blocks and unfinished futures may
// all refer to it, so keep it until `on_release` is called: once, on a thread
// of the library, and never after an error. It may destroy the stream.
//
// Null and cudaStreamPerThread are refused, since what they mean depends on the
// caller. For the null stream, use the device's default one.
absl::StatusOr<Stream> WrapStream(const Device& device, CUstream_st* stream,
                                  Task on_release = nullptr);

// The cudaStream_t to launch kernels on; null if `stream` is not a CUDA one.
CUstream_st* NativeStream(const Stream& stream);

}  // namespace tandem::cuda

#endif  // TANDEM_CORE_CUDA_CUDA_H_
