// How the tests of CUDA play the user's part: through the driver, so that they
// run on the double and on a GPU alike.

#ifndef TANDEM_TESTS_DEVICES_CUDA_CUDA_TEST_H_
#define TANDEM_TESTS_DEVICES_CUDA_CUDA_TEST_H_

#include <dlfcn.h>

#include "tandem/core/cuda/cuda.h"
#include "tandem/core/cuda/driver/driver.h"
#include "tandem/tests/devices/conformance/suite.h"

// Calls any function of the driver.
#define CU(function, ...)                  \
  reinterpret_cast<decltype(&::function)>( \
      ::tandem::test::FindInDriver(TANDEM_CUDA_SYMBOL(function)))(__VA_ARGS__)

#define ASSERT_CU(...) ASSERT_EQ(CU(__VA_ARGS__), CUDA_SUCCESS)
#define EXPECT_CU(...) EXPECT_EQ(CU(__VA_ARGS__), CUDA_SUCCESS)

namespace tandem::test {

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

class CudaTest : public DeviceTest {
 private:
  const CurrentGpu current_;
};

}  // namespace tandem::test

#endif  // TANDEM_TESTS_DEVICES_CUDA_CUDA_TEST_H_
