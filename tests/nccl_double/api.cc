// The NCCL double: a fake libnccl.so.2 that models NCCL 2.28 on top of the CUDA
// double, so that the nccl backend can be tested without a GPU. This file holds
// NCCL's C functions. Each turns its operation into sends, receives and
// reductions of a Kernel (kernel.h), which a thread of the Communicator
// (communicator.h) runs over local sockets (socket_mesh.h).
//
// Wherever NCCL allows several behaviours, the double picks the one most likely
// to expose a bug:
// - A nonblocking call is not on its stream until it has been polled a few
//   times.
// - The first use of a peer, and of each collective at a small and at a large
//   size, connects. Its launch waits for the peers, and then for the whole GPU.
// - A kernel holds up its stream until the peers have done their part.
// - Ranks whose calls differ get garbage or hang.
// - A dead peer leaves the kernel running. It raises an asynchronous error
//   between ranks that have an NCCL_HOSTID, and none between others.
// - An abort lets the stream go on with invalid data.
// - Finalising, destroying and aborting wait for the graphs that have captured
//   the communicator. Destroying also waits for every peer to leave.
// - Two ranks on one GPU need different values of NCCL_HOSTID.
//
// A call that breaks one of NCCL's rules aborts the process. So do two kernels
// that run at once on a GPU without NCCL_LAUNCH_ORDER_IMPLICIT=1.

#include <unistd.h>

#include <atomic>
#include <cstdlib>
#include <mutex>
#include <random>
#include <set>
#include <string>
#include <string_view>
#include <utility>

#include "tests/nccl_double/communicator.h"

// NOLINTBEGIN(readability-identifier-naming): nccl.h chose the names.

// A communicator, and what is needed to check the calls that are made on it.
struct ncclComm : tandem::nccl_double::Communicator {
  using Communicator::Communicator;

  // Set during an ApiCall, to detect two threads that call at once.
  std::atomic<bool> in_call = false;
  bool finalized = false;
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
  std::set<Connection> connections;
};
thread_local Group group;

// The communicators of this process, for the functions that tests call.
struct Registry {
  static Registry& Get() {
    static Registry& registry = *new Registry;
    return registry;
  }

  std::mutex mutex;
  std::set<ncclComm*> live;
  int destroyed = 0;  // By ncclCommDestroy.
  // Whether ncclCommGetAsyncError has given an error.
  std::atomic<bool> has_reported_error = false;
};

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

  // Returns the communicator's error, if it has one. Aborts if it has a
  // nonblocking call in progress, or has been finalised.
  ncclResult_t CheckIdle() const {
    if (comm_->is_busy() || comm_->finalized) {
      AbortOnMisuse("a communicator that is busy or finalized takes no call");
    }
    return comm_->error();
  }

 private:
  ncclComm* comm_;
};

void Delete(ncclComm* comm) {
  {
    const std::scoped_lock lock(Registry::Get().mutex);
    Registry::Get().live.erase(comm);
  }
  delete comm;
}

// Returns the connection that the collective `name` uses for `bytes` bytes.
Connection AlgorithmFor(const std::string& name, size_t bytes) {
  return {.algorithm = name + (bytes < 65536 ? "/tree" : "/ring")};
}

// Calls `add(Kernel&)` to add an operation to the calling thread's group. If no
// group is open, the operation is launched as a group of its own. As in NCCL,
// an operation with a `count` of zero is dropped.
template <typename F>
ncclResult_t AddToGroup(ncclComm* comm, CUstream stream, size_t count,
                        const Connection& connection, F add) {
  ncclGroupStart();
  ncclResult_t result = ncclSuccess;
  {
    const ApiCall call(comm);
    result = call.CheckIdle();
    if (group.comm == nullptr) {
      group = {group.depth, comm, stream,
               std::make_shared<Kernel>(comm->rank())};
    }
    if (group.comm != comm || group.stream != stream) {
      AbortOnMisuse(
          "the double takes one communicator and one stream in a group");
    }
    if (count > 0 && result == ncclSuccess) {
      group.connections.insert(connection);
      add(*group.kernel);
    }
  }
  const ncclResult_t ended = ncclGroupEnd();
  return result == ncclSuccess ? ended : result;
}

const char* OffsetBy(const void* data, size_t offset) {
  return static_cast<const char*>(data) + offset;
}

}  // namespace

// NOLINTBEGIN(readability-inconsistent-declaration-parameter-name)
extern "C" {

const char* ncclGetErrorString(ncclResult_t result) {
  return result == ncclInvalidUsage  ? "invalid usage"
         : result == ncclRemoteError ? "remote process exited"
                                     : "an error";
}

ncclResult_t ncclGetVersion(int* version) {
  *version = NCCL_VERSION_CODE;
  return ncclSuccess;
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
  const char* blocking = std::getenv("NCCL_COMM_BLOCKING");
  ncclComm* const comm = *out =
      new ncclComm(id, rank, ranks,
                   blocking != nullptr ? std::string_view(blocking) == "1"
                                       : config->blocking != 0);
  {
    const std::scoped_lock lock(Registry::Get().mutex);
    Registry::Get().live.insert(comm);
  }
  return comm->StartCall([comm] { return comm->Init(); });
}

ncclResult_t ncclCommGetAsyncError(ncclComm_t comm, ncclResult_t* state) {
  const ApiCall call(comm);
  *state = comm->Poll();
  if (*state != ncclSuccess && *state != ncclInProgress) {
    Registry::Get().has_reported_error = true;
  }
  return ncclSuccess;
}

ncclResult_t ncclCommFinalize(ncclComm_t comm) {
  const ApiCall call(comm);
  if (const ncclResult_t error = call.CheckIdle()) return error;
  comm->finalized = true;
  return comm->StartCall([comm] { return comm->Finalize(); });
}

ncclResult_t ncclCommDestroy(ncclComm_t comm) {
  if (!comm->finalized || comm->is_busy()) {
    AbortOnMisuse("only a finalized communicator can be destroyed");
  }
  comm->AwaitPeers();
  Delete(comm);
  const std::scoped_lock lock(Registry::Get().mutex);
  ++Registry::Get().destroyed;
  return ncclSuccess;
}

ncclResult_t ncclCommAbort(ncclComm_t comm) {
  {
    const ApiCall call(comm);
    comm->Abort();
  }
  Delete(comm);
  return ncclSuccess;
}

// For tests: breaks the connections of this process's communicators.
void TandemDoubleCutConnections() {
  const std::scoped_lock lock(Registry::Get().mutex);
  for (ncclComm* comm : Registry::Get().live) comm->CutConnections();
}

// For tests: returns whether ncclCommGetAsyncError has ever given an error.
bool TandemDoubleHasReportedError() {
  return Registry::Get().has_reported_error;
}

// For tests: returns how many communicators ncclCommDestroy has freed.
int TandemDoubleDestroyedCommunicators() {
  const std::scoped_lock lock(Registry::Get().mutex);
  return Registry::Get().destroyed;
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
  const ApiCall call(ended.comm);
  return ended.comm->StartCall([ended] {
    return ended.comm->Launch(ended.kernel, ended.stream, ended.connections);
  });
}

ncclResult_t ncclSend(const void* data, size_t count, ncclDataType_t type,
                      int peer, ncclComm_t comm, cudaStream_t stream) {
  return AddToGroup(comm, stream, count, {peer}, [&](Kernel& kernel) {
    kernel.Send(peer, data, count * SizeOf(type));
  });
}

ncclResult_t ncclRecv(void* data, size_t count, ncclDataType_t type, int peer,
                      ncclComm_t comm, cudaStream_t stream) {
  return AddToGroup(comm, stream, count, {peer}, [&](Kernel& kernel) {
    kernel.Receive(peer, data, count * SizeOf(type));
  });
}

ncclResult_t ncclBroadcast(const void* input, void* output, size_t count,
                           ncclDataType_t type, int root, ncclComm_t comm,
                           cudaStream_t stream) {
  const Connection connection = AlgorithmFor("Broadcast", count * SizeOf(type));
  return AddToGroup(comm, stream, count, connection, [&](Kernel& kernel) {
    // The root sends to every rank, itself included.
    for (int peer = 0; peer < comm->ranks() && comm->rank() == root; ++peer) {
      kernel.Send(peer, input, count * SizeOf(type));
    }
    kernel.Receive(root, output, count * SizeOf(type));
  });
}

ncclResult_t ncclAllGather(const void* input, void* output, size_t count,
                           ncclDataType_t type, ncclComm_t comm,
                           cudaStream_t stream) {
  const size_t bytes = count * SizeOf(type);
  const Connection connection = AlgorithmFor("AllGather", bytes);
  return AddToGroup(comm, stream, count, connection, [&](Kernel& kernel) {
    for (int peer = 0; peer < comm->ranks(); ++peer) {
      kernel.Send(peer, input, bytes);
      kernel.Receive(peer, static_cast<char*>(output) + peer * bytes, bytes);
    }
  });
}

ncclResult_t ncclReduce(const void* input, void* output, size_t count,
                        ncclDataType_t type, ncclRedOp_t op, int root,
                        ncclComm_t comm, cudaStream_t stream) {
  const Connection connection = AlgorithmFor("Reduce", count * SizeOf(type));
  return AddToGroup(comm, stream, count, connection, [&](Kernel& kernel) {
    kernel.Send(root, input, count * SizeOf(type));
    if (comm->rank() == root) {
      kernel.Reduce(comm->ranks(), output, count, type, op);
    }
  });
}

ncclResult_t ncclAllReduce(const void* input, void* output, size_t count,
                           ncclDataType_t type, ncclRedOp_t op, ncclComm_t comm,
                           cudaStream_t stream) {
  const Connection connection = AlgorithmFor("AllReduce", count * SizeOf(type));
  return AddToGroup(comm, stream, count, connection, [&](Kernel& kernel) {
    for (int peer = 0; peer < comm->ranks(); ++peer) {
      kernel.Send(peer, input, count * SizeOf(type));
    }
    kernel.Reduce(comm->ranks(), output, count, type, op);
  });
}

ncclResult_t ncclReduceScatter(const void* input, void* output, size_t count,
                               ncclDataType_t type, ncclRedOp_t op,
                               ncclComm_t comm, cudaStream_t stream) {
  const size_t bytes = count * SizeOf(type);
  const Connection connection = AlgorithmFor("ReduceScatter", bytes);
  return AddToGroup(comm, stream, count, connection, [&](Kernel& kernel) {
    for (int peer = 0; peer < comm->ranks(); ++peer) {
      kernel.Send(peer, OffsetBy(input, peer * bytes), bytes);
    }
    kernel.Reduce(comm->ranks(), output, count, type, op);
  });
}

}  // extern "C"
// NOLINTEND(readability-inconsistent-declaration-parameter-name)
// NOLINTEND(readability-identifier-naming)

}  // namespace tandem::nccl_double
