// A model of two GPUs, behind the driver's C interface.
//
// Where CUDA leaves room, it is as unhelpful as it may be. Streams advance in a
// random order. All host functions share one thread, and none runs after a
// fault. Freeing waits for the whole GPU, and so does a pageable copy for its
// stream. The host cannot touch device memory. A graph runs its newest ready
// node first. GPU 1 has no virtual memory management.
//
// What the driver would answer with an error gets that error. What would be
// undefined, such as a call from a host function, ends the process.
//
// It does not model timing, or how the legacy stream orders itself
// against blocking ones.

#ifndef TANDEM_TESTS_CUDA_DOUBLE_MACHINE_H_
#define TANDEM_TESTS_CUDA_DOUBLE_MACHINE_H_

#include <cuda.h>

#include <array>
#include <condition_variable>
#include <cstddef>
#include <cstdint>
#include <deque>
#include <functional>
#include <map>
#include <memory>
#include <mutex>
#include <set>
#include <vector>

namespace tandem::cuda_double {

inline constexpr int kGpus = 2;
inline constexpr size_t kMemoryBytes = size_t{512} << 20;
inline constexpr size_t kPageSize = size_t{2} << 20;

struct Span {
  CUdeviceptr address;
  size_t bytes;
};

// One entry in a stream's queue.
struct Work {
  std::function<bool()> is_ready;  // Null if it always is.
  std::function<CUresult()> run;   // An error is a fault of the context.
  bool is_host_function = false;
  std::vector<Span> touches;
};

// A graph, while it is captured and afterwards.
struct Graph {
  struct Node {
    Work work;
    std::set<size_t> after;
  };

  uint64_t id = 0;
  CUstream origin = nullptr;
  CUstreamCaptureMode mode = CU_STREAM_CAPTURE_MODE_GLOBAL;
  bool capturing = true;
  bool ruined = false;
  std::vector<Node> nodes;
};

}  // namespace tandem::cuda_double

// NOLINTBEGIN(readability-identifier-naming): cuda.h chose these names.
struct CUstream_st {
  CUcontext context = nullptr;
  bool blocking = false;
  bool destroyed = false;
  bool in_host_function = false;
  std::deque<tandem::cuda_double::Work> queue;
  uint64_t queued = 0;
  uint64_t finished = 0;
  std::shared_ptr<tandem::cuda_double::Graph> capture;
  std::set<size_t> last_nodes;  // Of the capture.
};

struct CUctx_st {
  bool active = false;
  CUresult fault = CUDA_SUCCESS;
  size_t used_bytes = 0;
  CUstream_st legacy;
};

struct CUevent_st {
  bool has_passed() const {
    return stream == nullptr || stream->finished >= position;
  }

  CUcontext context = nullptr;
  CUstream stream = nullptr;
  uint64_t position = 0;
  std::shared_ptr<tandem::cuda_double::Graph> capture;
  std::set<size_t> nodes;
};
// NOLINTEND(readability-identifier-naming)

namespace tandem::cuda_double {

// All the state. It is guarded by `mutex`, and never destroyed.
struct Machine {
  static Machine& Get();

  // Starts the threads that stand for the GPUs.
  void Start();

  std::mutex mutex;
  std::condition_variable changed;
  bool started = false;
  std::array<CUctx_st, kGpus> contexts;
  std::deque<CUstream_st> streams;  // Destroyed ones stay, to catch their use.
  std::deque<CUevent_st> events;
  std::vector<CUstream> busy_streams;
  std::vector<std::shared_ptr<Graph>> captures;
  uint64_t next_capture_id = 0;
};

struct ThreadState {
  std::vector<CUcontext> contexts;
  CUstreamCaptureMode capture_mode = CU_STREAM_CAPTURE_MODE_GLOBAL;
  bool in_host_function = false;
};
ThreadState& ThisThread();

[[noreturn]] void BrokenRule(const char* rule);

// Holds the machine for one call of the interface.
class Call {
 public:
  Call();

  // Why a call that needs the current context must fail, if it must.
  CUresult Check() const;

  // Likewise for a call that a capture in the global mode forbids, and that
  // ruins such a capture.
  CUresult CheckUnsafe() const;

  CUcontext context() const { return ThisThread().contexts.back(); }
  CUstream Resolve(CUstream stream) const;

  // Adds to the stream's queue, or to the graph that it is capturing.
  CUresult Enqueue(CUstream stream, Work work) const;

  // Lets other calls go on until `done` or a fault. Returns the fault.
  CUresult Await(const std::function<bool()>& done);

  Machine& machine = Machine::Get();

 private:
  std::unique_lock<std::mutex> lock_;
};

// Where the host finds the byte at `address`; null if a kernel would fault.
std::byte* LocateForKernel(CUdeviceptr address);

// The capture that keeps `stream` from being used, if it is a legacy one.
Graph* BlockingCapture(const Machine& machine, CUstream stream);

}  // namespace tandem::cuda_double

#define TANDEM_DOUBLE_TRY(expression)                                 \
  do {                                                                \
    if (const CUresult tried = (expression); tried != CUDA_SUCCESS) { \
      return tried;                                                   \
    }                                                                 \
  } while (false)

#endif  // TANDEM_TESTS_CUDA_DOUBLE_MACHINE_H_
