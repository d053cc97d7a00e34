// The CUDA double's driver functions for initialisation, devices, contexts and
// error names. simulator.h describes the double.

#include <cstdio>
#include <cstdlib>
#include <utility>

#include "tests/cuda_double/simulator.h"

namespace tandem::cuda_double {

// NOLINTBEGIN(readability-inconsistent-declaration-parameter-name)
extern "C" {

CUresult cuInit(unsigned /*flags*/) {
  const char* visible = std::getenv("CUDA_VISIBLE_DEVICES");
  if (visible != nullptr && *visible == '\0') return CUDA_ERROR_NO_DEVICE;
  ApiCall().simulator.Start();
  return CUDA_SUCCESS;
}

CUresult cuGetErrorName(CUresult error, const char** name) {
  switch (error) {
#define TANDEM_NAME(code) \
  case code:              \
    *name = #code;        \
    return CUDA_SUCCESS
    TANDEM_NAME(CUDA_ERROR_ILLEGAL_ADDRESS);
    TANDEM_NAME(CUDA_ERROR_INVALID_VALUE);
    TANDEM_NAME(CUDA_ERROR_LAUNCH_FAILED);
    TANDEM_NAME(CUDA_ERROR_OUT_OF_MEMORY);
#undef TANDEM_NAME
    default:
      *name = nullptr;
      return CUDA_ERROR_INVALID_VALUE;
  }
}

CUresult cuDeviceGetCount(int* count) {
  if (!ApiCall().simulator.started) return CUDA_ERROR_NOT_INITIALIZED;
  *count = kGpus;
  return CUDA_SUCCESS;
}

CUresult cuDeviceGet(CUdevice* device, int ordinal) {
  if (ordinal < 0 || ordinal >= kGpus) return CUDA_ERROR_INVALID_DEVICE;
  *device = ordinal;
  return CUDA_SUCCESS;
}

CUresult cuDeviceGetName(char* name, int length, CUdevice /*device*/) {
  std::snprintf(name, length, "the CUDA double, which is not a GPU");
  return CUDA_SUCCESS;
}

CUresult cuDeviceGetAttribute(int* value, CUdevice_attribute attribute,
                              CUdevice device) {
  switch (attribute) {
    case CU_DEVICE_ATTRIBUTE_VIRTUAL_MEMORY_MANAGEMENT_SUPPORTED:
    case CU_DEVICE_ATTRIBUTE_HANDLE_TYPE_POSIX_FILE_DESCRIPTOR_SUPPORTED:
      *value = device == 0 ? 1 : 0;
      return CUDA_SUCCESS;
    default:
      return CUDA_ERROR_INVALID_VALUE;
  }
}

CUresult cuDeviceTotalMem(size_t* bytes, CUdevice /*device*/) {
  *bytes = kMemoryBytes;
  return CUDA_SUCCESS;
}

CUresult cuDevicePrimaryCtxRetain(CUcontext* context, CUdevice device) {
  const ApiCall call;
  *context = &call.simulator.contexts.at(device);
  (*context)->active = true;
  return CUDA_SUCCESS;
}

CUresult cuDevicePrimaryCtxGetState(CUdevice device, unsigned* flags,
                                    int* active) {
  *flags = 0;
  *active = ApiCall().simulator.contexts.at(device).active ? 1 : 0;
  return CUDA_SUCCESS;
}

CUresult cuCtxPushCurrent(CUcontext context) {
  const ApiCall call;
  ThisThread().contexts.push_back(context);
  return CUDA_SUCCESS;
}

CUresult cuCtxPopCurrent(CUcontext* context) {
  const ApiCall call;
  if (ThisThread().contexts.empty()) return CUDA_ERROR_INVALID_CONTEXT;
  *context = call.context();
  ThisThread().contexts.pop_back();
  return CUDA_SUCCESS;
}

CUresult cuCtxGetCurrent(CUcontext* context) {
  const ApiCall call;
  *context = ThisThread().contexts.empty() ? nullptr : call.context();
  return CUDA_SUCCESS;
}

CUresult cuThreadExchangeStreamCaptureMode(CUstreamCaptureMode* mode) {
  const ApiCall call;
  std::swap(*mode, ThisThread().capture_mode);
  return CUDA_SUCCESS;
}

// Returns how many events have been created. The real driver has no such
// function, so tests also look this symbol up to tell the double from a GPU.
size_t TandemDoubleEventsCreated() { return ApiCall().simulator.events.size(); }

// For tests: returns whether a call is waiting for the device, and so holds the
// driver-wide lock. This function does not wait for that lock.
bool TandemDoubleDriverIsLocked() {
  const std::scoped_lock lock(Simulator::Get().mutex);
  return Simulator::Get().driver_is_locked;
}

// For tests: returns how many calls this thread has made to the driver, apart
// from those that need none of the simulator's state.
size_t TandemDoubleCallsOfThisThread() { return ThisThread().calls; }

}  // extern "C"
// NOLINTEND(readability-inconsistent-declaration-parameter-name)

}  // namespace tandem::cuda_double
