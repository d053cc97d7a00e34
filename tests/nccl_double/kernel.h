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

#include "tests/nccl_double/socket_mesh.h"

// Calls a function of the CUDA driver, which here is the CUDA double.
#define TANDEM_DOUBLE_CU(function, ...)                                       \
  reinterpret_cast<decltype(&::function)>(                                    \
      dlsym(dlopen("libcuda.so.1", RTLD_NOW), TANDEM_DOUBLE_NAME(function)))( \
      __VA_ARGS__)
#define TANDEM_DOUBLE_NAME(symbol) #symbol

// The functions that the CUDA double has for this one.
extern "C" CUresult TandemDoubleLaunchHostFunction(
    CUstream stream, const std::function<void()>* function);
extern "C" void* TandemDoubleAllocatePinned(size_t bytes);

namespace tandem::nccl_double {

// Prints `rule`, a rule of NCCL that the caller has broken, and aborts.
[[noreturn]] void AbortOnMisuse(const char* rule);

// Returns the size of one element in bytes.
size_t SizeOf(ncclDataType_t type);

// Stands in for the GPU kernel that NCCL launches for one group of calls. Send,
// Receive and Reduce describe its work. The stream and the communicator's
// thread then do that work together:
//
//   the stream (Enqueue)                the communicator's thread (Run)
//   copies the inputs to the host
//   calls `start`                 --->  sends, receives and reduces
//   waits for done_flag_          <---  sets done_flag_ (Finish)
//   copies the outputs to the GPU
//
// A graph may run one kernel many times.
class Kernel {
 public:
  explicit Kernel(int rank) : rank_(rank) {}
  Kernel(const Kernel&) = delete;
  Kernel& operator=(const Kernel&) = delete;
  ~Kernel();

  bool empty() const { return input_copies_.empty() && output_copies_.empty(); }

  // Send and Receive add a transfer of the `bytes` bytes at the device address
  // `data`. `peer` may be this rank.
  void Send(int peer, const void* data, size_t bytes);
  void Receive(int peer, void* data, size_t bytes);

  // Adds a step that receives `count` elements from each of `ranks` ranks, and
  // reduces them into the device address `data`.
  void Reduce(int ranks, void* data, size_t count, ncclDataType_t type,
              ncclRedOp_t op);

  // Queues the stream's half of the work. The stream, or the graph that it is
  // capturing, keeps `kernel` and `start` alive while it may need them.
  static void Enqueue(const std::shared_ptr<Kernel>& kernel, CUstream stream,
                      const std::function<void()>& start);

  // Does the thread's half of the work. After an abort it returns at once, and
  // leaves the outputs invalid.
  void Run(SocketMesh& mesh) const;

  // Lets the stream go on.
  void Finish() const { std::atomic_ref(*done_flag_).store(1); }

 private:
  // A buffer on the device, and its staging copy on the host.
  struct Copy {
    const void* device;
    std::span<std::byte> host;
  };

  // Returns `bytes` bytes of pinned memory, which last as long as this kernel.
  std::span<std::byte> AllocatePinned(size_t bytes);

  const int rank_;
  // The blocks behind AllocatePinned, which go back to a pool on destruction.
  std::vector<std::span<std::byte>> pinned_;
  std::vector<Copy> input_copies_;
  std::vector<Copy> output_copies_;
  std::vector<Message> sends_;
  std::vector<Message> receives_;
  // What to run once all the messages have arrived.
  std::vector<std::function<void()>> reductions_;
  // A word of pinned memory, which the stream waits for Finish to set to 1.
  uint32_t* done_flag_ = nullptr;
};

}  // namespace tandem::nccl_double

#endif  // TANDEM_TESTS_NCCL_DOUBLE_KERNEL_H_
