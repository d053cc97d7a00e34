#ifndef TANDEM_C10D_NCCL_LIBRARY_WATCHDOG_H_
#define TANDEM_C10D_NCCL_LIBRARY_WATCHDOG_H_

#include <atomic>
#include <memory>
#include <utility>

#include "absl/status/status.h"
#include "absl/status/statusor.h"
#include "absl/time/time.h"
#include "tandem/c10d/nccl/library/communicator.h"
#include "tandem/c10d/nccl/ordering/agreement.h"
#include "tandem/c10d/net/failure/failure_detector.h"
#include "tandem/core/future.h"

namespace tandem::c10d::nccl {

// The thread that ends a communicator. Ending one blocks, for the GPU and for
// the peers, so no other thread does it. The thread aborts or destroys the
// communicator when it is asked to. It also aborts by itself in two cases that
// the front end cannot handle:
//
//   - The front end is blocked. A call such as cudaFree waits for the GPU and
//     blocks all other calls to the driver meanwhile, the front end's polls
//     included. If a kernel is waiting for a failed peer, only an abort ends
//     that. So this thread makes no call to the driver before it aborts.
//   - A peer or the network fails after an operation has been captured in a
//     graph. The front end does not see the graph's replays.
//
// The thread is detached, and may outlive the group. Thread-safe.
class Watchdog {
 public:
  // The parts of the backend that the thread uses, and so keeps alive.
  struct Parts {
    std::shared_ptr<Communicator> communicator;
    std::shared_ptr<net::FailureDetector> detector;
    std::shared_ptr<Agreement> agreement;
  };

  // Starts the thread for the group that `context` is creating.
  static absl::StatusOr<std::shared_ptr<Watchdog>> Start(
      Parts parts, const BackendContext& context);

  // Notes a sign of life from the front end. While it has unconfirmed
  // operations, it must call this at least every 100 ms.
  void NoteActivity() {
    has_been_active_.store(true, std::memory_order_relaxed);
  }

  // Notes that an operation is being captured in a graph.
  void NoteCapture() { has_captured_.store(true); }
  bool has_captured() const { return has_captured_.load(); }

  // Abort has `cause` reported to the peers, and the communicator aborted.
  // Close has it destroyed once every peer has closed the group, since a peer's
  // kernel may use it until then. Neither blocks, and only the first of their
  // calls counts.
  void Abort(const absl::Status& cause) { Request(cause); }
  void Close() { Request(absl::OkStatus()); }

  // Returns a future that becomes ready when the communicator has been freed.
  Future<> ended() const { return ended_.future(); }

 private:
  Watchdog(Parts parts, const BackendContext& context)
      : parts_(std::move(parts)),
        rank_(context.rank()),
        timeout_(context.timeout()) {}

  // Sets `request_` to a cause for an abort, or to OK for a close, unless it
  // has been set.
  void Request(const absl::Status& cause);

  // Blocks until the communicator must end. Returns the cause with which to
  // abort it, or OK after Close.
  absl::Status Watch();

  // Returns the error for the first peer that is known to have died or, failing
  // that, to have closed. Returns OK if there is none.
  absl::Status ExplainFirstLeaver() const;

  // Ends the communicator as the result of Watch says.
  void End(const absl::Status& cause);

  // Blocks until every peer has closed the group, and returns OK. Fails if one
  // fails or dies, or after the timeout. In a large group the news can be lost
  // with ranks that exit before others have closed. The wait then lasts until
  // the timeout, since to end it early could harm a running kernel.
  absl::Status AwaitPeers();

  const Parts parts_;
  const int rank_;
  const absl::Duration timeout_;

  std::atomic<bool> has_been_active_ = false;  // Since the thread last looked.
  std::atomic<bool> has_captured_ = false;

  // The thread that sets the flag gives `request_` the result for Watch.
  std::atomic_flag is_requested_;
  Promise<> request_;
  Promise<> ended_;
};

}  // namespace tandem::c10d::nccl

#endif  // TANDEM_C10D_NCCL_LIBRARY_WATCHDOG_H_
