// The CUDA double: a fake libcuda.so.1 that simulates two GPUs on host threads,
// so that Tandem's CUDA code can be tested without one. This header holds the
// state that the driver functions in the other files share.
//
// Wherever CUDA allows several behaviours, the double picks the one most likely
// to expose a bug:
// - A GPU's streams share CUDA_DEVICE_MAX_CONNECTIONS hardware queues, 8 by
//   default. Each queue runs its work strictly in order, so a stream that waits
//   holds up the others of its queue. The queues advance in a random order.
// - All host functions share one thread, and none runs after a fault.
// - Allocating, freeing, mapping or pinning memory, and loading a module or a
//   kernel, wait for all the work that is queued on the GPU. Meanwhile they
//   hold a driver-wide lock, which blocks every call of every other thread.
// - A kernel is not loaded until cuFuncLoad or its first launch.
// - Even on an idle stream, the newest event is pending at its first query.
// - A copy with pageable memory waits for its stream.
// - The host cannot touch device memory.
// - A graph runs its newest ready node first.
// - GPU 1 has no virtual memory management.
//
// A call that the real driver would answer with an error gets that error. A
// call whose behaviour would be undefined, such as one from a host function,
// aborts the process.
//
// The double does not model timing, or how the legacy stream orders itself
// against blocking streams.

#ifndef TANDEM_TESTS_CUDA_DOUBLE_SIMULATOR_H_
#define TANDEM_TESTS_CUDA_DOUBLE_SIMULATOR_H_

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
#include <string>
#include <vector>

namespace tandem::cuda_double {

inline constexpr int kGpus = 2;
// The memory of each GPU.
inline constexpr size_t kMemoryBytes = size_t{512} << 20;
// The granularity of virtual memory management.
inline constexpr size_t kPageSize = size_t{2} << 20;

struct MemoryRange {
  CUdeviceptr address;
  size_t bytes;
};

// One entry in a stream's queue.
struct Work {
  // Returns whether the work can start. Null means that it always can.
  std::function<bool()> is_ready;
  // Does the work; null for a mere wait. An error becomes a fault of the
  // context.
  std::function<CUresult()> run;
  bool is_host_function = false;
  // The memory that the work uses, which must not be freed while it is queued.
  std::vector<MemoryRange> accessed_ranges;
  // How many entries its hardware queue had received before this one.
  uint64_t position = 0;
};

// Orders the work of the streams that share it. The entries themselves are kept
// by their streams.
struct HardwareQueue {
  int streams = 0;  // How many use it, apart from destroyed ones.
  // How many entries have ever been queued, and how many have finished.
  uint64_t queued = 0;
  uint64_t finished = 0;
};

// A CUDA graph, during its capture and afterwards.
struct Graph {
  struct Node {
    Work work;
    // The indices of the nodes that must run before this one.
    std::set<size_t> dependencies;
  };

  uint64_t id = 0;
  // The stream on which the capture began, and on which it must end.
  CUstream origin = nullptr;
  CUstreamCaptureMode mode = CU_STREAM_CAPTURE_MODE_GLOBAL;
  bool capturing = true;
  // Whether a forbidden call was made, so that ending the capture fails.
  bool invalidated = false;
  std::vector<Node> nodes;
};

}  // namespace tandem::cuda_double

// The objects behind the handles CUstream, CUcontext, CUevent and CUfunction.
// NOLINTBEGIN(readability-identifier-naming): cuda.h chose these names.
struct CUstream_st {
  CUcontext context = nullptr;
  tandem::cuda_double::HardwareQueue* hardware_queue = nullptr;
  // Whether the stream was created without CU_STREAM_NON_BLOCKING.
  bool blocking = false;
  bool destroyed = false;
  bool in_host_function = false;
  std::deque<tandem::cuda_double::Work> queue;
  // How many entries have ever been queued, and how many have finished.
  uint64_t queued = 0;
  uint64_t finished = 0;
  // The last event recorded on the stream, until it is queried or the stream is
  // synchronised.
  CUevent fresh_event = nullptr;
  // The graph that the stream is capturing, or null.
  std::shared_ptr<tandem::cuda_double::Graph> capture;
  // The nodes of that graph on which the stream's next node will depend.
  std::set<size_t> last_nodes;
};

struct CUfunc_st {
  std::string name;
  bool loaded = false;
};

struct CUctx_st {
  // Adds `stream` to this context, on the hardware queue with the fewest
  // streams.
  void AddStream(CUstream_st& stream);

  // Whether the primary context has been retained.
  bool active = false;
  // The error of the first work that failed, which every later call returns.
  CUresult fault = CUDA_SUCCESS;
  size_t used_bytes = 0;
  // The greatest `used_bytes` since TandemDoubleTakePeakBytes was last called.
  size_t peak_bytes = 0;
  std::vector<tandem::cuda_double::HardwareQueue> hardware_queues;
  std::deque<CUfunc_st> kernels;
  CUstream_st legacy;
};

struct CUevent_st {
  bool has_passed() const {
    return stream == nullptr || stream->finished >= position;
  }

  CUcontext context = nullptr;
  // The stream of the last recording, or null, and its `queued` at that time.
  CUstream stream = nullptr;
  uint64_t position = 0;
  // If the event was recorded in a capture: the graph, and the stream's
  // `last_nodes` at that time.
  std::shared_ptr<tandem::cuda_double::Graph> capture;
  std::set<size_t> nodes;
};
// NOLINTEND(readability-identifier-naming)

namespace tandem::cuda_double {

// The state of both GPUs. There is one instance, which is never destroyed.
//
// `mutex` guards all of it, and the streams, contexts, events and graphs too.
// Driver functions hold it through an ApiCall. Two threads run the queued work:
// one runs host functions, with the mutex released, and the other runs
// everything else, with the mutex held.
struct Simulator {
  static Simulator& Get();

  // Starts those two threads, on the first call.
  void Start();

  std::mutex mutex;
  // Notified whenever work is queued or finishes.
  std::condition_variable changed;
  bool started = false;
  // The driver-wide lock, which ApiCall::WaitForDevice holds.
  bool driver_is_locked = false;
  std::array<CUctx_st, kGpus> contexts;
  // Destroyed streams stay here, so that a use of one can be detected.
  std::deque<CUstream_st> streams;
  std::deque<CUevent_st> events;
  // The streams that have queued work.
  std::vector<CUstream> busy_streams;
  // The graphs that are being captured.
  std::vector<std::shared_ptr<Graph>> captures;
  uint64_t next_capture_id = 0;
};

// What the driver keeps for each thread.
struct ThreadState {
  // The stack of contexts, whose last is the current one.
  std::vector<CUcontext> contexts;
  CUstreamCaptureMode capture_mode = CU_STREAM_CAPTURE_MODE_GLOBAL;
  bool in_host_function = false;
  size_t calls = 0;  // How many ApiCall objects the thread has made.
};
ThreadState& ThisThread();

// Prints `rule`, a rule of CUDA that the caller has broken, and aborts.
[[noreturn]] void AbortOnMisuse(const char* rule);

// Locks the simulator for one call to a driver function, and provides the steps
// that those functions share. The constructor blocks while another call holds
// the driver-wide lock, and aborts inside a host function.
class ApiCall {
 public:
  ApiCall();

  // Returns the error for a call that needs the current context: the driver is
  // not initialised, the thread has no context, or the context has had a fault.
  CUresult CheckContext() const;

  // Does CheckContext for a call that CUDA deems unsafe during a capture, such
  // as cuMemAlloc. If any stream is capturing in the global mode and this
  // thread's mode is not relaxed, also invalidates that capture and returns an
  // error.
  CUresult CheckUnsafeInCapture() const;

  CUcontext context() const { return ThisThread().contexts.back(); }

  // Returns the object behind a stream handle. Aborts if the stream was
  // destroyed, or if the handle is null or CU_STREAM_PER_THREAD, whose meaning
  // varies.
  CUstream Resolve(CUstream stream) const;

  // Adds `work` to the queue of a resolved stream, or to the graph that the
  // stream is capturing.
  CUresult Enqueue(CUstream stream, Work work) const;

  // Blocks, with the simulator unlocked, until `done` returns true or the
  // current context has a fault. Returns that fault, or CUDA_SUCCESS.
  CUresult WaitUntil(const std::function<bool()>& done);

  // Does as WaitUntil for all the work that is queued in the current context,
  // and holds the driver-wide lock meanwhile.
  CUresult WaitForDevice();

  Simulator& simulator = Simulator::Get();

 private:
  std::unique_lock<std::mutex> lock_;
};

// Returns the host's pointer to the byte that a kernel finds at `address`, or
// null if the kernel would fault there.
std::byte* LocateForKernel(CUdeviceptr address);

// If `stream` is a legacy stream and a blocking stream of its context has begun
// a capture, which forbids its use, returns that capture. Otherwise returns
// null.
Graph* BlockingCapture(const Simulator& simulator, CUstream stream);

}  // namespace tandem::cuda_double

// Returns from the enclosing function if the CUresult `expression` is an error.
#define TANDEM_DOUBLE_RETURN_IF_ERROR(expression)  \
  do {                                             \
    if (const CUresult call_result = (expression); \
        call_result != CUDA_SUCCESS) {             \
      return call_result;                          \
    }                                              \
  } while (false)

#endif  // TANDEM_TESTS_CUDA_DOUBLE_SIMULATOR_H_
