#ifndef TANDEM_TESTS_NCCL_DOUBLE_COMMUNICATOR_H_
#define TANDEM_TESTS_NCCL_DOUBLE_COMMUNICATOR_H_

#include <atomic>
#include <condition_variable>
#include <deque>
#include <functional>
#include <memory>
#include <mutex>
#include <set>
#include <string>
#include <thread>
#include <vector>

#include "tests/nccl_double/kernel.h"
#include "tests/nccl_double/socket_mesh.h"

namespace tandem::nccl_double {

// What an operation needs to have been connected: an algorithm, which involves
// every rank, or the link to one peer.
struct Connection {
  static constexpr int kAllRanks = -1;

  auto operator<=>(const Connection&) const = default;

  int peer = kAllRanks;
  std::string algorithm;
};

// One rank's communicator. Its "calls" are the parts of NCCL's functions that
// may block, which api.cc runs through StartCall. A thread of the communicator
// runs the kernels, in the order in which their streams start them.
//
// The user's threads must use it one at a time.
class Communicator {
 public:
  // Makes a communicator on the thread's current GPU. Init must follow.
  Communicator(const ncclUniqueId& id, int rank, int ranks, bool blocking);
  Communicator(const Communicator&) = delete;
  Communicator& operator=(const Communicator&) = delete;

  // Waits for the call in progress, for the kernels and the graphs that hold
  // them, and then for the whole GPU.
  ~Communicator();

  int rank() const { return rank_; }
  int ranks() const { return ranks_; }

  // Runs `call` on a new thread. A blocking communicator waits for its result.
  // Any other returns ncclInProgress, and starts it only at the third Poll.
  ncclResult_t StartCall(std::function<ncclResult_t()> call);

  // Implements ncclCommGetAsyncError.
  ncclResult_t Poll();

  // Returns whether Poll has yet to report the end of a call.
  bool is_busy() const { return call_ != nullptr; }

  // Returns the result of the last call, or an error of the network.
  ncclResult_t error() const;

  // The calls. Init connects to the peers, and fails if two ranks have one GPU.
  // Launch makes those of `connections` that are new, and queues `kernel`.
  // Finalize waits for the kernels, and for the graphs that hold them.
  ncclResult_t Init();
  ncclResult_t Launch(const std::shared_ptr<Kernel>& kernel, CUstream stream,
                      const std::set<Connection>& connections);
  ncclResult_t Finalize();

  // Blocks until every peer has called this too, has aborted, or is dead.
  void AwaitPeers() { control_.Disconnect(); }

  // Makes the kernels and the call in progress give up.
  void Abort();

  // Breaks the connections that the kernels use. Any thread may call it.
  void CutConnections() { data_.Cut(); }

 private:
  // Waits for the peers that take part in the new ones of `connections`, and
  // then for the GPU. Returns false after an abort.
  bool Connect(const std::set<Connection>& connections);

  // Waits for all the work on the GPU, as NCCL does when it allocates or frees.
  static void WaitForDevice();

  // Runs `call_` on `call_thread_`.
  void StartCallThread();

  // Hands `kernel` to `kernel_thread_`. A null kernel ends that thread.
  void Push(std::shared_ptr<Kernel> kernel);
  void RunKernels();

  const int rank_;
  const int ranks_;
  const bool blocking_;
  // NCCL_HOSTID. Ranks that have one count as separate hosts.
  std::string host_id_;
  CUcontext context_ = nullptr;
  SocketMesh control_;  // For the calls.
  SocketMesh data_;     // For the kernels.
  std::set<Connection> connected_;

  // The call in progress, or null.
  std::function<ncclResult_t()> call_;
  int polls_before_call_ = 0;
  std::thread call_thread_;
  std::atomic<ncclResult_t> call_result_ = ncclSuccess;

  // Each stream or graph that may still start a kernel holds a copy.
  const std::shared_ptr<int> kernel_token_ = std::make_shared<int>();

  std::mutex mutex_;  // Guards `started_kernels_`.
  std::condition_variable changed_;
  std::deque<std::shared_ptr<Kernel>> started_kernels_;
  std::thread kernel_thread_;
};

// What ncclGetLastError returns. As in NCCL, there is one for the process.
extern std::atomic<const char*> last_error;

}  // namespace tandem::nccl_double

#endif  // TANDEM_TESTS_NCCL_DOUBLE_COMMUNICATOR_H_
