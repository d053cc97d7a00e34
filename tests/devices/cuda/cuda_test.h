// Helpers for the CUDA tests. Where a test plays the part of a user's own CUDA
// code, it calls the driver directly, so that it runs on the CUDA double and on
// a GPU alike.

#ifndef TANDEM_TESTS_DEVICES_CUDA_CUDA_TEST_H_
#define TANDEM_TESTS_DEVICES_CUDA_CUDA_TEST_H_

#include <dlfcn.h>

#include "tandem/core/cuda/cuda.h"
#include "tandem/core/cuda/driver/driver.h"
#include "tandem/tests/devices/conformance/suite.h"

// Calls any function of the driver, and yields its CUresult.
#define CU(function, ...)                  \
  reinterpret_cast<decltype(&::function)>( \
      ::tandem::test::FindInDriver(TANDEM_CUDA_SYMBOL(function)))(__VA_ARGS__)

// ASSERT_CU and EXPECT_CU make such a call and check that it succeeds.
#define ASSERT_CU(...) ASSERT_EQ(CU(__VA_ARGS__), CUDA_SUCCESS)
#define EXPECT_CU(...) EXPECT_EQ(CU(__VA_ARGS__), CUDA_SUCCESS)

namespace tandem::test {

// Returns the address of `symbol` in the driver, or null if it has none.
inline void* FindInDriver(const char* symbol) {
  return dlsym(dlopen(cuda::kDriverLibrary, RTLD_NOW), symbol);
}

// Makes a GPU the thread's current one, as cudaSetDevice would, while in scope.
class CurrentGpu {
 public:
  explicit CurrentGpu(int index = 0) {
    CUdevice device = 0;
    CUcontext context = nullptr;
    EXPECT_CU(cuInit, 0);
    EXPECT_CU(cuDeviceGet, &device, index);
    EXPECT_CU(cuDevicePrimaryCtxRetain, &context, device);
    EXPECT_CU(cuCtxPushCurrent, context);
  }
  CurrentGpu(const CurrentGpu&) = delete;
  CurrentGpu& operator=(const CurrentGpu&) = delete;
  ~CurrentGpu() {
    CUcontext context = nullptr;
    CU(cuCtxPopCurrent, &context);
  }
};

// The fixture of the device conformance suite, with GPU 0 current on the test's
// thread so that CU calls work.
class CudaTest : public DeviceTest {
 private:
  const CurrentGpu current_;
};

}  // namespace tandem::test

#endif  // TANDEM_TESTS_DEVICES_CUDA_CUDA_TEST_H_
