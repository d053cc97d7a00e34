#ifndef TANDEM_C10D_UCX_TRANSPORT_WORKER_H_
#define TANDEM_C10D_UCX_TRANSPORT_WORKER_H_

#include <array>
#include <cstddef>
#include <optional>
#include <string>
#include <utility>
#include <vector>

#include "absl/container/flat_hash_map.h"
#include "absl/functional/function_ref.h"
#include "absl/status/status.h"
#include "absl/types/span.h"
#include "tandem/c10d/backend.h"
#include "tandem/c10d/net/failure/failure_detector.h"
#include "tandem/c10d/net/transport/transport.h"
#include "tandem/c10d/ucx/transport/library.h"

namespace tandem::c10d::ucx {

// One UCX worker, with its context and its endpoints. A message is a tagged
// one, whose tag is its channel and its sender, and UCX matches those in order.
//
// Thread-compatible.
class Worker {
 public:
  Worker(const Library& ucx, net::FailureDetector& detector)
      : ucx_(ucx), detector_(detector) {}
  Worker(const Worker&) = delete;
  Worker& operator=(const Worker&) = delete;

  // Ends all messages, and returns once nothing touches their bytes.
  ~Worker();

  // Does the work of ConnectTransport.
  absl::Status Connect(BackendContext& context, const std::string& address,
                       absl::Span<const int> neighbours);

  // These do as the methods of net::Transport.
  void Post(net::Message& message) { Start(message, /*is_synchronous=*/false); }
  absl::StatusOr<bool> Poll(net::Channel channel);
  absl::Status CheckLink(int peer, bool sends);
  void Flush(Deadline deadline);

  // Lets UCX handle some events, and returns whether there were any.
  bool Progress();

  // Makes event_fd() readable at the next event. Returns false instead if there
  // is one already.
  bool Arm() { return ucx_.ucp_worker_arm(worker_) == UCS_OK; }
  int event_fd() const { return event_fd_; }

 private:
  // A message, and what UCX returned for it: null if it is complete, an error,
  // or a request.
  struct Pending {
    net::Message* message;
    ucs_status_ptr_t request;
  };

  struct Peer {
    ucp_ep_h endpoint = nullptr;
    absl::Status error;  // Why the endpoint has failed, or could not be made.
  };

  absl::Status CreateWorker(const std::string& address);

  // Exchanges a byte with each of `neighbours`, so that a fabric that does not
  // work fails the creation.
  absl::Status Greet(absl::Span<const int> neighbours, Deadline deadline);

  // Gives `message` to UCX. A synchronous send waits for its receive.
  void Start(net::Message& message, bool is_synchronous);

  // If `pending` has succeeded or failed, records that and returns true.
  bool End(const Pending& pending);

  // Returns the endpoint to `rank`, which it makes if need be, or null if that
  // has failed.
  ucp_ep_h EndpointOf(int rank);

  // UCX calls this within ucp_worker_progress. `worker` is the Worker.
  static void OnEndpointError(void* worker, ucp_ep_h endpoint,
                              ucs_status_t result);

  // Records `result`, an error in talking to `rank`.
  void RecordError(int rank, ucs_status_t result);

  bool IsInProgress(void* request) const {
    return ucx_.ucp_request_check_status(request) == UCS_INPROGRESS;
  }

  // Drives the worker until `is_over` returns true or `deadline` passes, and
  // returns whether it was the first.
  bool ProgressUntil(Deadline deadline, absl::FunctionRef<bool()> is_over);

  // Cancels the receives, and closes the endpoints by force, which fails the
  // sends and stops any transfer that the hardware has in progress.
  void EndAllRequests();

  const Library& ucx_;
  net::FailureDetector& detector_;
  ucp_context_h context_ = nullptr;
  ucp_worker_h worker_ = nullptr;
  int event_fd_ = -1;  // UCX owns it.

  std::vector<std::string> addresses_;  // Of the workers, by rank.
  absl::flat_hash_map<int, Peer> peers_;
  std::array<std::vector<Pending>, net::kNumChannels> pending_;
  std::vector<void*>
      flushes_;  // The requests of Flush, to be freed at the end.
  // Greet's messages and their bytes, which UCX may still use if it fails.
  std::vector<std::pair<net::Message, std::byte>> greetings_;
  // Started by CheckLink, and dropped whenever the worker makes progress.
  std::optional<Stopwatch> idle_since_;
  absl::Status own_error_;  // The first that no lost peer explains.
};

}  // namespace tandem::c10d::ucx

#endif  // TANDEM_C10D_UCX_TRANSPORT_WORKER_H_
