// Helpers with which a test plays the part of a user's own CUDA code. They call
// the driver directly, so they work on the CUDA double and on a GPU alike.

#ifndef TANDEM_TESTS_DEVICES_CUDA_DRIVER_CALLS_H_
#define TANDEM_TESTS_DEVICES_CUDA_DRIVER_CALLS_H_

#include <dlfcn.h>

#include "absl/functional/function_ref.h"
#include "gtest/gtest.h"
#include "tandem/core/cuda/cuda.h"
#include "tandem/core/cuda/driver/driver.h"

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

// A CUDA graph of the work that `body` queues on `stream`. It is captured in
// the global mode, the strictest, in which an unsafe call on any thread fails
// it.
class Graph {
 public:
  Graph(const Stream& stream, absl::FunctionRef<void()> body)
      : stream_(cuda::NativeStream(stream)) {
    EXPECT_CU(cuStreamBeginCapture, stream_, CU_STREAM_CAPTURE_MODE_GLOBAL);
    body();
    CUgraph graph = nullptr;
    EXPECT_CU(cuStreamEndCapture, stream_, &graph);
    if (graph == nullptr) return;
    EXPECT_CU(cuGraphInstantiate, &executable_, graph, 0);
    EXPECT_CU(cuGraphDestroy, graph);
  }
  Graph(const Graph&) = delete;
  Graph& operator=(const Graph&) = delete;
  ~Graph() {
    if (executable_ != nullptr) CU(cuGraphExecDestroy, executable_);
  }

  // Queues a replay of the graph on the stream that captured it.
  void Launch() const {
    ASSERT_NE(executable_, nullptr);
    ASSERT_CU(cuGraphLaunch, executable_, stream_);
  }

 private:
  CUstream stream_;
  CUgraphExec executable_ = nullptr;
};

// Returns whether the driver is the CUDA double.
inline bool IsOnTheDouble() {
  return FindInDriver("TandemDoubleEventsCreated") != nullptr;
}

// Calls a function that only the CUDA double has.
template <typename Result, typename... Args>
Result CallDouble(const char* name, Args... arguments) {
  return reinterpret_cast<Result (*)(Args...)>(FindInDriver(name))(
      arguments...);
}

// Returns a kernel that does nothing and has never been launched, so that its
// first launch may have to load it. Needs a current GPU.
inline CUfunction NewEmptyKernel() {
  CUmodule module = nullptr;
  CUfunction kernel = nullptr;
  EXPECT_CU(cuModuleLoadData, &module,
            ".version 7.0\n.target sm_75\n.address_size 64\n"
            ".visible .entry empty() { ret; }\n");
  EXPECT_CU(cuModuleGetFunction, &kernel, module, "empty");
  return kernel;
}

// Launches one thread of a kernel that has no parameters.
inline void LaunchKernel(CUfunction kernel, const Stream& stream) {
  EXPECT_CU(cuLaunchKernel, kernel, 1, 1, 1, 1, 1, 1, 0,
            cuda::NativeStream(stream), nullptr, nullptr);
}

// Memory from cuMemAlloc, to be freed later. A free may wait for all the work
// on the GPU, and block every other thread's calls to the driver meanwhile.
class DriverMemory {
 public:
  DriverMemory() {
    const CurrentGpu current;
    EXPECT_CU(cuMemAlloc, &address_, 4096);
  }

  void Free() const {
    const CurrentGpu current;
    EXPECT_CU(cuMemFree, address_);
  }

 private:
  CUdeviceptr address_ = 0;
};

}  // namespace tandem::test

#endif  // TANDEM_TESTS_DEVICES_CUDA_DRIVER_CALLS_H_
