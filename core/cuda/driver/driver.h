#ifndef TANDEM_CORE_CUDA_DRIVER_DRIVER_H_
#define TANDEM_CORE_CUDA_DRIVER_DRIVER_H_

#include <cuda.h>

#include <string_view>

#include "absl/status/status.h"
#include "absl/status/statusor.h"
#include "tandem/core/fork/fork.h"

// Applies the macro X to every function of the driver that Tandem calls.
#define TANDEM_CUDA_FUNCTIONS(X)    \
  X(cuCtxGetCurrent)                \
  X(cuCtxPopCurrent)                \
  X(cuCtxPushCurrent)               \
  X(cuDeviceGet)                    \
  X(cuDeviceGetAttribute)           \
  X(cuDeviceGetCount)               \
  X(cuDevicePrimaryCtxRetain)       \
  X(cuDeviceTotalMem)               \
  X(cuEventCreate)                  \
  X(cuEventQuery)                   \
  X(cuEventRecord)                  \
  X(cuGetErrorName)                 \
  X(cuInit)                         \
  X(cuLaunchHostFunc)               \
  X(cuLaunchKernel)                 \
  X(cuMemAddressFree)               \
  X(cuMemAddressReserve)            \
  X(cuMemAlloc)                     \
  X(cuMemCreate)                    \
  X(cuMemExportToShareableHandle)   \
  X(cuMemFree)                      \
  X(cuMemFreeHost)                  \
  X(cuMemGetAllocationGranularity)  \
  X(cuMemGetInfo)                   \
  X(cuMemHostAlloc)                 \
  X(cuMemHostGetDevicePointer)      \
  X(cuMemImportFromShareableHandle) \
  X(cuMemMap)                       \
  X(cuMemRelease)                   \
  X(cuMemSetAccess)                 \
  X(cuMemUnmap)                     \
  X(cuMemcpy2DAsync)                \
  X(cuMemcpyAsync)                  \
  X(cuMemsetD8Async)                \
  X(cuModuleGetFunction)            \
  X(cuModuleLoadData)               \
  X(cuStreamCreate)                 \
  X(cuStreamDestroy)                \
  X(cuStreamGetCaptureInfo)         \
  X(cuStreamGetCtx)                 \
  X(cuStreamSynchronize)            \
  X(cuStreamWaitEvent)              \
  X(cuStreamWaitValue32)            \
  X(cuThreadExchangeStreamCaptureMode)

// Expands to the symbol of a function of cuda.h, as a string. That may differ
// from its name: cuda.h defines cuMemAlloc as cuMemAlloc_v2, for example.
#define TANDEM_CUDA_SYMBOL(function) TANDEM_CUDA_SYMBOL_IMPL(function)
#define TANDEM_CUDA_SYMBOL_IMPL(symbol) #symbol

namespace tandem::cuda {

inline constexpr char kDriverLibrary[] = "libcuda.so.1";

// The functions of the CUDA driver, which is loaded at run time so that a
// program can start on a machine without one.
//
// Tandem uses the driver instead of the CUDA runtime for two reasons. The
// driver keeps no last error for Tandem to clobber, and it lets a call restore
// the thread's context without creating one on GPU 0.
struct Driver {
  // Loads and initialises the driver on the first call. Later calls return the
  // same driver, or the same error. Thread-safe.
  static absl::StatusOr<const Driver*> Load();

  // Returns the error for a failure of the function named `call`, with a code
  // that suits `result`.
  absl::Status Error(CUresult result, std::string_view call) const;

// Declares one pointer for each function, with the same name and type.
// NOLINTNEXTLINE(bugprone-macro-parentheses)
#define TANDEM_DECLARE(function) decltype(&::function) function = nullptr;
  TANDEM_CUDA_FUNCTIONS(TANDEM_DECLARE)
#undef TANDEM_DECLARE

  // Null in a driver from before CUDA 12.4, which is too old for Tandem's
  // kernel but serves for everything else.
  decltype(&::cuFuncLoad) load_function = nullptr;

  int device_count = 0;
  ForkStamp stamp;  // The process that initialised the driver.
};

}  // namespace tandem::cuda

#endif  // TANDEM_CORE_CUDA_DRIVER_DRIVER_H_
