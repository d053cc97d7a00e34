// The NCCL double: a fake libnccl.so.2 that models NCCL 2.28 on top of the CUDA
// double, so that the nccl backend can be tested without a GPU. This file holds
// NCCL's C functions. Each turns its operation into sends, receives and
// reductions of a Kernel (kernel.h), which a thread of the communicator runs
// over local sockets (socket_mesh.h).
//
// Wherever NCCL allows several behaviours, the double picks the one most likely
// to expose a bug:
// - A nonblocking call is not on its stream until it has been polled a few
//   times.
// - A kernel holds up its stream until the peers have done their part.
// - Ranks whose calls differ get garbage or hang, and a dead peer raises no
//   error.
// - An abort lets the stream go on with invalid data.
// - Two ranks on one GPU need different values of NCCL_HOSTID.
//
// A call that breaks one of NCCL's rules aborts the process.

#include <unistd.h>

#include <algorithm>
#include <condition_variable>
#include <cstdlib>
#include <deque>
#include <mutex>
#include <random>
#include <string>
#include <string_view>
#include <thread>
#include <utility>

#include "tests/nccl_double/kernel.h"

// NOLINTBEGIN(readability-identifier-naming): nccl.h chose the names.

// One rank's communicator. The user's threads call it one at a time, and queue
// kernels for `thread`, which connects to the peers and then runs them in
// order. `mutex` guards only `kernels`.
struct ncclComm {
  ncclComm(const ncclUniqueId& id, int own_rank, int size)
      : rank(own_rank), ranks(size), mesh(id.internal, own_rank, size) {}

  const int rank;
  const int ranks;
  bool blocking = true;
  CUcontext context = nullptr;
  // Set during an ApiCall, to detect two threads that call at once.
  std::atomic<bool> in_call = false;
  // ncclInProgress until `thread` has connected to the peers or failed to.
  std::atomic<ncclResult_t> init_result = ncclInProgress;
  bool finalized = false;

  // What the last nonblocking call has yet to do, and how many more calls to
  // ncclCommGetAsyncError come before it is done.
  std::function<void()> deferred_work;
  int polls_left = 0;

  tandem::nccl_double::SocketMesh mesh;
  std::mutex mutex;
  std::condition_variable changed;
  // The kernels that `thread` has yet to run. A null entry ends the thread.
  std::deque<std::shared_ptr<tandem::nccl_double::Kernel>> kernels;
  std::thread thread;
};

namespace tandem::nccl_double {
namespace {

// The operations that a thread has issued since its outermost ncclGroupStart.
// `depth` counts the groups that are open.
struct Group {
  int depth = 0;
  ncclComm* comm = nullptr;
  CUstream stream = nullptr;
  std::shared_ptr<Kernel> kernel;
};
thread_local Group group;

// What ncclGetLastError returns. As in NCCL, there is one for the process.
std::atomic<const char*> last_error = "";

// Marks a communicator as in use for one call to an NCCL function. Aborts if
// another thread is already using it.
class ApiCall {
 public:
  explicit ApiCall(ncclComm* comm) : comm_(comm) {
    if (comm->in_call.exchange(true)) {
      AbortOnMisuse("one thread at a time may use a communicator");
    }
  }
  ApiCall(const ApiCall&) = delete;
  ApiCall& operator=(const ApiCall&) = delete;
  ~ApiCall() { comm_->in_call.store(false); }

  // Aborts unless the communicator is initialised, has no nonblocking call in
  // progress, and has not been finalised.
  void RequireIdle() const {
    if (comm_->init_result != ncclSuccess || comm_->deferred_work ||
        comm_->finalized) {
      AbortOnMisuse(
          "a communicator that is busy, failed or finalized takes no call");
    }
  }

  // Runs `work` at once on a blocking communicator. On a nonblocking one,
  // leaves it to the third poll from now, and returns ncclInProgress.
  ncclResult_t RunOrDefer(std::function<void()> work) const {
    if (comm_->blocking) {
      work();
      return ncclSuccess;
    }
    comm_->deferred_work = std::move(work);
    comm_->polls_left = 3;
    return ncclInProgress;
  }

 private:
  ncclComm* comm_;
};

// Queues `kernel` for the communicator's thread.
void PushKernel(ncclComm& comm, std::shared_ptr<Kernel> kernel) {
  const std::scoped_lock lock(comm.mutex);
  comm.kernels.push_back(std::move(kernel));
  comm.changed.notify_all();
}

// Connects to every peer and exchanges `gpu_id`, which names this rank's GPU
// and host. Fails, as NCCL does, if two ranks have the same one.
ncclResult_t ConnectRanks(ncclComm& comm, std::string gpu_id) {
  gpu_id.resize(64);
  std::vector<std::string> gpu_ids(comm.ranks, gpu_id);
  std::vector<Message> sends;
  std::vector<Message> receives;
  for (int peer = 0; peer < comm.ranks; ++peer) {
    if (peer == comm.rank) continue;
    sends.push_back({peer, std::as_writable_bytes(std::span(gpu_id))});
    receives.push_back(
        {peer, std::as_writable_bytes(std::span(gpu_ids[peer]))});
  }
  if (!comm.mesh.Connect() || !comm.mesh.SendAndReceive(sends, receives)) {
    return ncclInternalError;
  }
  std::ranges::sort(gpu_ids);
  if (std::ranges::adjacent_find(gpu_ids) == gpu_ids.end()) return ncclSuccess;
  last_error = "Duplicate GPU detected";
  return ncclInvalidUsage;
}

// The body of a communicator's thread: connects, and then runs the queued
// kernels in order until it meets a null one.
void RunCommunicator(ncclComm* comm, const std::string& gpu_id) {
  comm->init_result = ConnectRanks(*comm, gpu_id);
  comm->init_result.notify_all();
  while (true) {
    std::unique_lock lock(comm->mutex);
    comm->changed.wait(lock, [&] { return !comm->kernels.empty(); });
    const std::shared_ptr<Kernel> kernel = std::move(comm->kernels.front());
    comm->kernels.pop_front();
    lock.unlock();
    if (kernel == nullptr) return;
    kernel->Run(comm->mesh);
  }
}

// Waits for the communicator's thread to run the kernels that are queued, and
// deletes the communicator.
ncclResult_t DestroyCommunicator(ncclComm* comm) {
  PushKernel(*comm, nullptr);
  comm->thread.join();
  delete comm;
  return ncclSuccess;
}

// Calls `add(Kernel&)` to add an operation to the calling thread's group. If no
// group is open, the operation is launched as a group of its own. As in NCCL,
// an operation with a `count` of zero is dropped.
template <typename F>
ncclResult_t AddToGroup(ncclComm* comm, CUstream stream, size_t count, F add) {
  ncclGroupStart();
  {
    const ApiCall call(comm);
    call.RequireIdle();
    if (group.comm == nullptr) {
      group = {group.depth, comm, stream, std::make_shared<Kernel>(comm->rank)};
    }
    if (group.comm != comm || group.stream != stream) {
      AbortOnMisuse(
          "the double takes one communicator and one stream in a group");
    }
    if (count > 0) add(*group.kernel);
  }
  return ncclGroupEnd();
}

const char* OffsetBy(const void* data, size_t offset) {
  return static_cast<const char*>(data) + offset;
}

}  // namespace

// NOLINTBEGIN(readability-inconsistent-declaration-parameter-name)
extern "C" {

const char* ncclGetErrorString(ncclResult_t result) {
  return result == ncclInvalidUsage ? "invalid usage" : "an error";
}

const char* ncclGetLastError(ncclComm_t /*comm*/) { return last_error; }

ncclResult_t ncclGetUniqueId(ncclUniqueId* id) {
  *id = {};
  std::snprintf(id->internal, sizeof(id->internal), "nccl-double/%d/%u/",
                getpid(), std::random_device()());
  return ncclSuccess;
}

ncclResult_t ncclCommInitRankConfig(ncclComm_t* out, int ranks, ncclUniqueId id,
                                    int rank, ncclConfig_t* config) {
  auto* comm = new ncclComm(id, rank, ranks);
  TANDEM_DOUBLE_CU(cuCtxGetCurrent, &comm->context);
  if (comm->context == nullptr) {
    AbortOnMisuse("the device must be set before init");
  }
  // Find out which of the two GPUs is current, without creating a context on
  // GPU 0.
  CUcontext gpu0_context = nullptr;
  unsigned flags = 0;
  int active = 0;
  TANDEM_DOUBLE_CU(cuDevicePrimaryCtxGetState, 0, &flags, &active);
  if (active != 0) TANDEM_DOUBLE_CU(cuDevicePrimaryCtxRetain, &gpu0_context, 0);
  const char* host = std::getenv("NCCL_HOSTID");
  const char* blocking = std::getenv("NCCL_COMM_BLOCKING");
  comm->blocking = blocking != nullptr ? std::string_view(blocking) == "1"
                                       : config->blocking != 0;
  comm->thread =
      std::thread(RunCommunicator, comm,
                  std::string(comm->context == gpu0_context ? "0" : "1") +
                      (host != nullptr ? host : ""));
  *out = comm;
  if (!comm->blocking) return ncclInProgress;
  comm->init_result.wait(ncclInProgress);
  return comm->init_result;
}

ncclResult_t ncclCommGetAsyncError(ncclComm_t comm, ncclResult_t* state) {
  const ApiCall call(comm);
  if (comm->deferred_work && --comm->polls_left == 0) {
    std::exchange(comm->deferred_work, {})();
  }
  *state = comm->deferred_work ? ncclInProgress : comm->init_result.load();
  return ncclSuccess;
}

ncclResult_t ncclCommFinalize(ncclComm_t comm) {
  const ApiCall call(comm);
  call.RequireIdle();
  return call.RunOrDefer([comm] { comm->finalized = true; });
}

ncclResult_t ncclCommDestroy(ncclComm_t comm) {
  if (!comm->finalized) {
    AbortOnMisuse("only a finalized communicator can be destroyed");
  }
  return DestroyCommunicator(comm);
}

ncclResult_t ncclCommAbort(ncclComm_t comm) {
  {
    const ApiCall call(comm);
    comm->mesh.Abort();
    // A launch in progress may still get onto its stream.
    if (comm->deferred_work) comm->deferred_work();
  }
  return DestroyCommunicator(comm);
}

ncclResult_t ncclGroupStart() {
  ++group.depth;
  return ncclSuccess;
}

ncclResult_t ncclGroupEnd() {
  if (group.depth == 0) AbortOnMisuse("no group is open");
  if (--group.depth > 0) return ncclSuccess;
  const Group ended = std::exchange(group, {});
  if (ended.comm == nullptr || ended.kernel->empty()) return ncclSuccess;
  return ApiCall(ended.comm).RunOrDefer([ended] {
    CUcontext popped = nullptr;
    TANDEM_DOUBLE_CU(cuCtxPushCurrent, ended.comm->context);
    Kernel::Enqueue(ended.kernel, ended.stream);
    TANDEM_DOUBLE_CU(cuCtxPopCurrent, &popped);
    PushKernel(*ended.comm, ended.kernel);
  });
}

ncclResult_t ncclSend(const void* data, size_t count, ncclDataType_t type,
                      int peer, ncclComm_t comm, cudaStream_t stream) {
  return AddToGroup(comm, stream, count, [&](Kernel& kernel) {
    kernel.Send(peer, data, count * SizeOf(type));
  });
}

ncclResult_t ncclRecv(void* data, size_t count, ncclDataType_t type, int peer,
                      ncclComm_t comm, cudaStream_t stream) {
  return AddToGroup(comm, stream, count, [&](Kernel& kernel) {
    kernel.Receive(peer, data, count * SizeOf(type));
  });
}

ncclResult_t ncclBroadcast(const void* input, void* output, size_t count,
                           ncclDataType_t type, int root, ncclComm_t comm,
                           cudaStream_t stream) {
  return AddToGroup(comm, stream, count, [&](Kernel& kernel) {
    // The root sends to every rank, itself included.
    for (int peer = 0; peer < comm->ranks && comm->rank == root; ++peer) {
      kernel.Send(peer, input, count * SizeOf(type));
    }
    kernel.Receive(root, output, count * SizeOf(type));
  });
}

ncclResult_t ncclAllGather(const void* input, void* output, size_t count,
                           ncclDataType_t type, ncclComm_t comm,
                           cudaStream_t stream) {
  const size_t bytes = count * SizeOf(type);
  return AddToGroup(comm, stream, count, [&](Kernel& kernel) {
    for (int peer = 0; peer < comm->ranks; ++peer) {
      kernel.Send(peer, input, bytes);
      kernel.Receive(peer, static_cast<char*>(output) + peer * bytes, bytes);
    }
  });
}

ncclResult_t ncclReduce(const void* input, void* output, size_t count,
                        ncclDataType_t type, ncclRedOp_t op, int root,
                        ncclComm_t comm, cudaStream_t stream) {
  return AddToGroup(comm, stream, count, [&](Kernel& kernel) {
    kernel.Send(root, input, count * SizeOf(type));
    if (comm->rank == root) kernel.Reduce(comm->ranks, output, count, type, op);
  });
}

ncclResult_t ncclAllReduce(const void* input, void* output, size_t count,
                           ncclDataType_t type, ncclRedOp_t op, ncclComm_t comm,
                           cudaStream_t stream) {
  return AddToGroup(comm, stream, count, [&](Kernel& kernel) {
    for (int peer = 0; peer < comm->ranks; ++peer) {
      kernel.Send(peer, input, count * SizeOf(type));
    }
    kernel.Reduce(comm->ranks, output, count, type, op);
  });
}

ncclResult_t ncclReduceScatter(const void* input, void* output, size_t count,
                               ncclDataType_t type, ncclRedOp_t op,
                               ncclComm_t comm, cudaStream_t stream) {
  const size_t bytes = count * SizeOf(type);
  return AddToGroup(comm, stream, count, [&](Kernel& kernel) {
    for (int peer = 0; peer < comm->ranks; ++peer) {
      kernel.Send(peer, OffsetBy(input, peer * bytes), bytes);
    }
    kernel.Reduce(comm->ranks, output, count, type, op);
  });
}

}  // extern "C"
// NOLINTEND(readability-inconsistent-declaration-parameter-name)
// NOLINTEND(readability-identifier-naming)

}  // namespace tandem::nccl_double
