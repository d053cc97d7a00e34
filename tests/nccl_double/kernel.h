#ifndef TANDEM_TESTS_NCCL_DOUBLE_KERNEL_H_
#define TANDEM_TESTS_NCCL_DOUBLE_KERNEL_H_

#include <cuda.h>
#include <dlfcn.h>
#include <nccl.h>

#include <atomic>
#include <cstddef>
#include <functional>
#include <memory>
#include <span>
#include <vector>

#include "tests/nccl_double/fabric.h"

// Calls a function of the CUDA driver, which is the double.
#define TANDEM_DOUBLE_CU(function, ...)                                       \
  reinterpret_cast<decltype(&::function)>(                                    \
      dlsym(dlopen("libcuda.so.1", RTLD_NOW), TANDEM_DOUBLE_NAME(function)))( \
      __VA_ARGS__)
#define TANDEM_DOUBLE_NAME(symbol) #symbol

namespace tandem::nccl_double {

[[noreturn]] void BrokenRule(const char* rule);

size_t SizeOf(ncclDataType_t type);

// The calls of one group. On its stream it copies its inputs to the host, waits
// until a thread has run it there, and copies its outputs back.
class Kernel {
 public:
  explicit Kernel(int rank) : rank_(rank) {}
  Kernel(const Kernel&) = delete;
  Kernel& operator=(const Kernel&) = delete;
  ~Kernel();

  bool empty() const { return loads_.empty() && stores_.empty(); }

  void Send(int peer, const void* data, size_t bytes);
  void Receive(int peer, void* data, size_t bytes);

  // Receives `count` elements from each of `ranks` ranks, and reduces them.
  void Reduce(int ranks, void* data, size_t count, ncclDataType_t type,
              ncclRedOp_t op);

  static void Enqueue(const std::shared_ptr<Kernel>& kernel, CUstream stream);

  // Waits for the stream to reach it, and lets the stream go on afterwards.
  // After an abort it does so at once, over invalid data.
  void Run(Fabric& fabric);

 private:
  struct Copy {
    const void* device;
    std::span<std::byte> host;
  };

  std::span<std::byte> Pinned(size_t bytes);

  const int rank_;
  std::vector<std::span<std::byte>> pinned_;
  std::vector<Copy> loads_;
  std::vector<Copy> stores_;
  std::vector<Message> sends_;
  std::vector<Message> receives_;
  std::vector<std::function<void()>> reductions_;
  std::atomic<bool> reached_ = false;
  uint32_t* gate_ = nullptr;
};

}  // namespace tandem::nccl_double

#endif  // TANDEM_TESTS_NCCL_DOUBLE_KERNEL_H_
