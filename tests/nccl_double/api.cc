// A model of NCCL 2.28 on the CUDA double, behind its C interface.
//
// Where NCCL leaves room, it is as unhelpful as it may be. A nonblocking call
// is not on its stream until it has been polled a few times. A kernel holds its
// stream until the peers have done their part. Ranks that differ get garbage or
// hang, and a dead peer raises no error. An abort lets the stream go on over
// invalid data. Two ranks on one GPU need different NCCL_HOSTIDs.
//
// A call that breaks one of NCCL's rules ends the process.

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
struct ncclComm {
  ncclComm(const ncclUniqueId& id, int own_rank, int size)
      : rank(own_rank), ranks(size), fabric(id.internal, own_rank, size) {}

  const int rank;
  const int ranks;
  bool blocking = true;
  CUcontext context = nullptr;
  std::atomic<bool> in_call = false;
  std::atomic<ncclResult_t> started = ncclInProgress;
  bool finalized = false;

  // What a nonblocking call has yet to do, and how many polls that takes.
  std::function<void()> unfinished;
  int polls_left = 0;

  tandem::nccl_double::Fabric fabric;
  std::mutex mutex;
  std::condition_variable changed;
  // Null ends the thread.
  std::deque<std::shared_ptr<tandem::nccl_double::Kernel>> kernels;
  std::thread thread;
};

namespace tandem::nccl_double {
namespace {

struct Group {
  int depth = 0;
  ncclComm* comm = nullptr;
  CUstream stream = nullptr;
  std::shared_ptr<Kernel> kernel;
};
thread_local Group group;

std::atomic<const char*> last_error = "";

// Holds a communicator for one call of the interface.
class Call {
 public:
  explicit Call(ncclComm* comm) : comm_(comm) {
    if (comm->in_call.exchange(true)) {
      BrokenRule("one thread at a time may use a communicator");
    }
  }
  Call(const Call&) = delete;
  Call& operator=(const Call&) = delete;
  ~Call() { comm_->in_call.store(false); }

  void RequireIdle() const {
    if (comm_->started != ncclSuccess || comm_->unfinished ||
        comm_->finalized) {
      BrokenRule(
          "a communicator that is busy, failed or finalized takes no call");
    }
  }

  ncclResult_t Do(std::function<void()> work) const {
    if (comm_->blocking) {
      work();
      return ncclSuccess;
    }
    comm_->unfinished = std::move(work);
    comm_->polls_left = 3;
    return ncclInProgress;
  }

 private:
  ncclComm* comm_;
};

void Push(ncclComm& comm, std::shared_ptr<Kernel> kernel) {
  const std::scoped_lock lock(comm.mutex);
  comm.kernels.push_back(std::move(kernel));
  comm.changed.notify_all();
}

ncclResult_t Start(ncclComm& comm, std::string place) {
  place.resize(64);
  std::vector<std::string> places(comm.ranks, place);
  std::vector<Message> sends;
  std::vector<Message> receives;
  for (int peer = 0; peer < comm.ranks; ++peer) {
    if (peer == comm.rank) continue;
    sends.push_back({peer, std::as_writable_bytes(std::span(place))});
    receives.push_back({peer, std::as_writable_bytes(std::span(places[peer]))});
  }
  if (!comm.fabric.Connect() || !comm.fabric.Move(sends, receives)) {
    return ncclInternalError;
  }
  std::ranges::sort(places);
  if (std::ranges::adjacent_find(places) == places.end()) return ncclSuccess;
  last_error = "Duplicate GPU detected";
  return ncclInvalidUsage;
}

void Serve(ncclComm* comm, const std::string& place) {
  comm->started = Start(*comm, place);
  comm->started.notify_all();
  while (true) {
    std::unique_lock lock(comm->mutex);
    comm->changed.wait(lock, [&] { return !comm->kernels.empty(); });
    const std::shared_ptr<Kernel> kernel = std::move(comm->kernels.front());
    comm->kernels.pop_front();
    lock.unlock();
    if (kernel == nullptr) return;
    kernel->Run(comm->fabric);
  }
}

ncclResult_t End(ncclComm* comm) {
  Push(*comm, nullptr);
  comm->thread.join();
  delete comm;
  return ncclSuccess;
}

// Adds to the thread's group, or launches alone. No elements means no call.
template <typename F>
ncclResult_t Add(ncclComm* comm, CUstream stream, size_t count, F add) {
  ncclGroupStart();
  {
    const Call call(comm);
    call.RequireIdle();
    if (group.comm == nullptr) {
      group = {group.depth, comm, stream, std::make_shared<Kernel>(comm->rank)};
    }
    if (group.comm != comm || group.stream != stream) {
      BrokenRule("the double takes one communicator and one stream in a group");
    }
    if (count > 0) add(*group.kernel);
  }
  return ncclGroupEnd();
}

const char* At(const void* data, size_t offset) {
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
    BrokenRule("the device must be set before init");
  }
  CUcontext first = nullptr;
  unsigned flags = 0;
  int active = 0;
  TANDEM_DOUBLE_CU(cuDevicePrimaryCtxGetState, 0, &flags, &active);
  if (active != 0) TANDEM_DOUBLE_CU(cuDevicePrimaryCtxRetain, &first, 0);
  const char* host = std::getenv("NCCL_HOSTID");
  const char* blocking = std::getenv("NCCL_COMM_BLOCKING");
  comm->blocking = blocking != nullptr ? std::string_view(blocking) == "1"
                                       : config->blocking != 0;
  comm->thread = std::thread(Serve, comm,
                             std::string(comm->context == first ? "0" : "1") +
                                 (host != nullptr ? host : ""));
  *out = comm;
  if (!comm->blocking) return ncclInProgress;
  comm->started.wait(ncclInProgress);
  return comm->started;
}

ncclResult_t ncclCommGetAsyncError(ncclComm_t comm, ncclResult_t* state) {
  const Call call(comm);
  if (comm->unfinished && --comm->polls_left == 0) {
    std::exchange(comm->unfinished, {})();
  }
  *state = comm->unfinished ? ncclInProgress : comm->started.load();
  return ncclSuccess;
}

ncclResult_t ncclCommFinalize(ncclComm_t comm) {
  const Call call(comm);
  call.RequireIdle();
  return call.Do([comm] { comm->finalized = true; });
}

ncclResult_t ncclCommDestroy(ncclComm_t comm) {
  if (!comm->finalized) {
    BrokenRule("only a finalized communicator can be destroyed");
  }
  return End(comm);
}

ncclResult_t ncclCommAbort(ncclComm_t comm) {
  {
    const Call call(comm);
    comm->fabric.Abort();
    // A launch in progress may still get onto its stream.
    if (comm->unfinished) comm->unfinished();
  }
  return End(comm);
}

ncclResult_t ncclGroupStart() {
  ++group.depth;
  return ncclSuccess;
}

ncclResult_t ncclGroupEnd() {
  if (group.depth == 0) BrokenRule("no group is open");
  if (--group.depth > 0) return ncclSuccess;
  const Group ended = std::exchange(group, {});
  if (ended.comm == nullptr || ended.kernel->empty()) return ncclSuccess;
  return Call(ended.comm).Do([ended] {
    CUcontext popped = nullptr;
    TANDEM_DOUBLE_CU(cuCtxPushCurrent, ended.comm->context);
    Kernel::Enqueue(ended.kernel, ended.stream);
    TANDEM_DOUBLE_CU(cuCtxPopCurrent, &popped);
    Push(*ended.comm, ended.kernel);
  });
}

ncclResult_t ncclSend(const void* data, size_t count, ncclDataType_t type,
                      int peer, ncclComm_t comm, cudaStream_t stream) {
  return Add(comm, stream, count, [&](Kernel& kernel) {
    kernel.Send(peer, data, count * SizeOf(type));
  });
}

ncclResult_t ncclRecv(void* data, size_t count, ncclDataType_t type, int peer,
                      ncclComm_t comm, cudaStream_t stream) {
  return Add(comm, stream, count, [&](Kernel& kernel) {
    kernel.Receive(peer, data, count * SizeOf(type));
  });
}

ncclResult_t ncclBroadcast(const void* input, void* output, size_t count,
                           ncclDataType_t type, int root, ncclComm_t comm,
                           cudaStream_t stream) {
  return Add(comm, stream, count, [&](Kernel& kernel) {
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
  return Add(comm, stream, count, [&](Kernel& kernel) {
    for (int peer = 0; peer < comm->ranks; ++peer) {
      kernel.Send(peer, input, bytes);
      kernel.Receive(peer, static_cast<char*>(output) + peer * bytes, bytes);
    }
  });
}

ncclResult_t ncclReduce(const void* input, void* output, size_t count,
                        ncclDataType_t type, ncclRedOp_t op, int root,
                        ncclComm_t comm, cudaStream_t stream) {
  return Add(comm, stream, count, [&](Kernel& kernel) {
    kernel.Send(root, input, count * SizeOf(type));
    if (comm->rank == root) kernel.Reduce(comm->ranks, output, count, type, op);
  });
}

ncclResult_t ncclAllReduce(const void* input, void* output, size_t count,
                           ncclDataType_t type, ncclRedOp_t op, ncclComm_t comm,
                           cudaStream_t stream) {
  return Add(comm, stream, count, [&](Kernel& kernel) {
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
  return Add(comm, stream, count, [&](Kernel& kernel) {
    for (int peer = 0; peer < comm->ranks; ++peer) {
      kernel.Send(peer, At(input, peer * bytes), bytes);
    }
    kernel.Reduce(comm->ranks, output, count, type, op);
  });
}

}  // extern "C"
// NOLINTEND(readability-inconsistent-declaration-parameter-name)
// NOLINTEND(readability-identifier-naming)

}  // namespace tandem::nccl_double
