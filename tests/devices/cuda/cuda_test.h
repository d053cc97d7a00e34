// The fixture of the tests that only CUDA devices have.

#ifndef TANDEM_TESTS_DEVICES_CUDA_CUDA_TEST_H_
#define TANDEM_TESTS_DEVICES_CUDA_CUDA_TEST_H_

#include "tandem/tests/devices/conformance/suite.h"
#include "tandem/tests/devices/cuda/driver_calls.h"

namespace tandem::test {

// The fixture of the device conformance suite, with GPU 0 current on the test's
// thread so that CU calls work.
class CudaTest : public DeviceTest {
 private:
  const CurrentGpu current_;
};

}  // namespace tandem::test

#endif  // TANDEM_TESTS_DEVICES_CUDA_CUDA_TEST_H_
