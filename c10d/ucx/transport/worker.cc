#include "tandem/c10d/ucx/transport/worker.h"

#include <algorithm>
#include <cstdint>
#include <cstdlib>

#include "absl/cleanup/cleanup.h"
#include "tandem/core/os/back_off.h"
#include "tandem/core/os/network.h"
#include "tandem/core/status.h"

namespace tandem::c10d::ucx {
namespace {

using net::Channel;
using net::Message;

// UCX never fails a receive whose sender has gone. One counts as lost once the
// sender has left and the worker has been idle for this long.
constexpr absl::Duration kDeliveryGrace = absl::Milliseconds(200);

// How long the destructor waits for UCX to let go of its requests, before it
// destroys the worker regardless.
constexpr absl::Duration kAbortTimeout = absl::Milliseconds(200);

size_t IndexOf(Channel channel) { return static_cast<size_t>(channel); }

ucp_tag_t TagOf(Channel channel, int sender) {
  return ucp_tag_t{IndexOf(channel)} << 32 | static_cast<uint32_t>(sender);
}

}  // namespace

Worker::~Worker() {
  if (worker_ != nullptr) {
    EndAllRequests();
    ucx_.ucp_worker_destroy(worker_);
  }
  if (context_ != nullptr) ucx_.ucp_cleanup(context_);
}

absl::Status Worker::Connect(BackendContext& context,
                             const std::string& address,
                             absl::Span<const int> neighbours) {
  TANDEM_RETURN_IF_ERROR(CreateWorker(address));
  ucp_address_t* own = nullptr;
  size_t length = 0;
  TANDEM_RETURN_IF_ERROR(ucx_.Check(
      ucx_.ucp_worker_get_address(worker_, &own, &length), "get its address"));
  const std::string own_address(reinterpret_cast<char*>(own), length);
  ucx_.ucp_worker_release_address(worker_, own);
  TANDEM_ASSIGN_OR_RETURN(addresses_, context.Exchange(own_address));
  return Greet(neighbours, context.deadline());
}

absl::Status Worker::CreateWorker(const std::string& address) {
  ucp_config_t* config = nullptr;
  TANDEM_RETURN_IF_ERROR(ucx_.Check(
      ucx_.ucp_config_read(nullptr, nullptr, &config), "read its variables"));
  const absl::Cleanup release = [&] { ucx_.ucp_config_release(config); };
  // Changes a default of UCX's, unless the user has set its variable.
  const auto prefer = [&](const std::string& name, const char* value) {
    if (std::getenv(("UCX_" + name).c_str()) != nullptr) {
      return absl::OkStatus();
    }
    return ucx_.Check(ucx_.ucp_config_modify(config, name.c_str(), value),
                      "set " + name);
  };
  // By default UCX listens on every interface.
  if (IsLoopback(address)) TANDEM_RETURN_IF_ERROR(prefer("NET_DEVICES", "lo"));
  // With these transports a peer reads this process's memory directly, which
  // nothing can stop once the send has failed and its bytes have been reused.
  TANDEM_RETURN_IF_ERROR(prefer("TLS", "^cma,knem,xpmem"));
  if (std::getenv("UCX_TLS") == nullptr) {
    // Otherwise UCX warns about each of those that it lacks.
    TANDEM_RETURN_IF_ERROR(prefer("WARN_INVALID_CONFIG", "n"));
  }
  const ucp_params_t features = {
      .field_mask = UCP_PARAM_FIELD_FEATURES,
      .features = UCP_FEATURE_TAG | UCP_FEATURE_WAKEUP};
  TANDEM_RETURN_IF_ERROR(
      ucx_.Check(ucx_.ucp_init_version(UCP_API_MAJOR, UCP_API_MINOR, &features,
                                       config, &context_),
                 "start (see UCX_TLS and UCX_NET_DEVICES)"));
  // Different threads call, but never at once.
  const ucp_worker_params_t threads = {
      .field_mask = UCP_WORKER_PARAM_FIELD_THREAD_MODE,
      .thread_mode = UCS_THREAD_MODE_SERIALIZED};
  TANDEM_RETURN_IF_ERROR(ucx_.Check(
      ucx_.ucp_worker_create(context_, &threads, &worker_), "create a worker"));
  return ucx_.Check(ucx_.ucp_worker_get_efd(worker_, &event_fd_),
                    "give a descriptor to sleep on");
}

absl::Status Worker::Greet(absl::Span<const int> neighbours,
                           Deadline deadline) {
  greetings_.resize(2 * neighbours.size());
  for (size_t i = 0; i < greetings_.size(); ++i) {
    auto& [message, byte] = greetings_[i];
    message = {
        neighbours[i / 2], Channel::kCollectives, i % 2 == 0, {&byte, 1}};
    // A synchronous send makes UCX finish connecting, which it would otherwise
    // put off until the first large message.
    Start(message, /*is_synchronous=*/true);
  }
  absl::Status status;
  const bool is_over = ProgressUntil(deadline, [&] {
    status = Poll(Channel::kCollectives).status();
    status.Update(detector_.failure());
    for (const auto& [peer, state] : peers_) {
      if (state.error.ok()) continue;
      status.Update(Blame(Unavailable("cannot reach %s: %s",
                                      detector_.members()[peer].Describe(),
                                      state.error.message()),
                          {peer}));
    }
    return !status.ok() || pending_[IndexOf(Channel::kCollectives)].empty();
  });
  return is_over ? status : DeadlineExceeded("UCX did not connect in time");
}

void Worker::Start(Message& message, bool is_synchronous) {
  const ucp_request_param_t no_options = {};
  const Bytes bytes = message.bytes;
  ucs_status_ptr_t request = nullptr;
  if (!message.sends) {
    request = ucx_.ucp_tag_recv_nbx(worker_, bytes.data(), bytes.size(),
                                    TagOf(message.channel, message.peer),
                                    ~ucp_tag_t{0}, &no_options);
  } else if (ucp_ep_h endpoint = EndpointOf(message.peer)) {
    const auto send =
        is_synchronous ? ucx_.ucp_tag_send_sync_nbx : ucx_.ucp_tag_send_nbx;
    request =
        send(endpoint, bytes.data(), bytes.size(),
             TagOf(message.channel, detector_.connector().rank()), &no_options);
  } else {
    return;
  }
  pending_[IndexOf(message.channel)].push_back({&message, request});
}

absl::StatusOr<bool> Worker::Poll(Channel channel) {
  const bool progressed = Progress();
  std::vector<Pending>& pending = pending_[IndexOf(channel)];
  const size_t ended =
      std::erase_if(pending, [&](const Pending& each) { return End(each); });
  TANDEM_RETURN_IF_ERROR(own_error_);
  return progressed || ended > 0;
}

bool Worker::Progress() {
  if (ucx_.ucp_worker_progress(worker_) == 0) return false;
  idle_since_.reset();
  return true;
}

bool Worker::End(const Pending& pending) {
  ucs_status_t result = UCS_PTR_STATUS(pending.request);
  if (UCS_PTR_IS_PTR(pending.request)) {
    result = ucx_.ucp_request_check_status(pending.request);
    if (result == UCS_INPROGRESS) return false;
    ucx_.ucp_request_free(pending.request);
  }
  pending.message->done = result == UCS_OK;
  if (result != UCS_OK) RecordError(pending.message->peer, result);
  return true;
}

absl::Status Worker::CheckLink(int peer, bool sends) {
  const auto known = peers_.find(peer);
  const absl::Status error =
      known != peers_.end() ? known->second.error : absl::OkStatus();
  if (sends) TANDEM_RETURN_IF_ERROR(error);
  if (error.ok() && !detector_.HasLeft(peer)) return absl::OkStatus();
  if (!idle_since_) idle_since_.emplace();
  if (idle_since_->Elapsed() < kDeliveryGrace) return absl::OkStatus();
  return error.ok() ? absl::UnavailableError("the peer has left") : error;
}

void Worker::Flush(Deadline deadline) {
  deadline = std::min(deadline, Deadline::After(net::kMaxBlindFlush));
  const ucp_request_param_t no_options = {};
  std::vector<std::pair<int, void*>> requests;
  for (const auto& [rank, peer] : peers_) {
    if (peer.endpoint == nullptr || !peer.error.ok()) continue;
    void* const request = ucx_.ucp_ep_flush_nbx(peer.endpoint, &no_options);
    if (UCS_PTR_IS_PTR(request)) requests.emplace_back(rank, request);
  }
  for (const std::pair<int, void*>& request : requests) {
    ProgressUntil(deadline, [&] {
      return !IsInProgress(request.second) ||
             detector_.HasLeft(request.first) ||
             !detector_.reported_failure().ok();
    });
    flushes_.push_back(request.second);
  }
}

ucp_ep_h Worker::EndpointOf(int rank) {
  Peer& peer = peers_[rank];
  if (peer.endpoint == nullptr && peer.error.ok()) {
    // Without this mode, a request to a peer that has died never ends.
    const ucp_ep_params_t options = {
        .field_mask = UCP_EP_PARAM_FIELD_REMOTE_ADDRESS |
                      UCP_EP_PARAM_FIELD_ERR_HANDLING_MODE |
                      UCP_EP_PARAM_FIELD_ERR_HANDLER,
        .address = reinterpret_cast<ucp_address_t*>(addresses_[rank].data()),
        .err_mode = UCP_ERR_HANDLING_MODE_PEER,
        .err_handler = {OnEndpointError, this}};
    ucp_ep_h endpoint = nullptr;
    const ucs_status_t result =
        ucx_.ucp_ep_create(worker_, &options, &endpoint);
    if (result != UCS_OK) RecordError(rank, result);
    peer.endpoint = result == UCS_OK ? endpoint : nullptr;
  }
  return peer.error.ok() ? peer.endpoint : nullptr;
}

void Worker::OnEndpointError(void* worker, ucp_ep_h endpoint,
                             ucs_status_t result) {
  auto& self = *static_cast<Worker*>(worker);
  for (const auto& [rank, peer] : self.peers_) {
    if (peer.endpoint == endpoint) return self.RecordError(rank, result);
  }
}

void Worker::RecordError(int rank, ucs_status_t result) {
  if (result == UCS_ERR_MESSAGE_TRUNCATED) {
    return own_error_.Update(Blame(
        DataLoss("rank %d sent a message that is too long", rank), {rank}));
  }
  const absl::Status error = ucx_.Check(result, "use the connection");
  (absl::IsUnavailable(error) ? peers_[rank].error : own_error_).Update(error);
}

bool Worker::ProgressUntil(Deadline deadline,
                           absl::FunctionRef<bool()> is_over) {
  const BackOff back_off(absl::Microseconds(20), absl::Milliseconds(5));
  while (!is_over()) {
    if (deadline.Expired()) return false;
    if (!Progress()) back_off.Sleep(deadline);
  }
  return true;
}

void Worker::EndAllRequests() {
  std::vector<void*> requests = std::exchange(flushes_, {});
  for (std::vector<Pending>& channel : pending_) {
    for (const Pending& pending : std::exchange(channel, {})) {
      if (!UCS_PTR_IS_PTR(pending.request)) continue;
      ucx_.ucp_request_cancel(worker_, pending.request);
      requests.push_back(pending.request);
    }
  }
  const ucp_request_param_t force = {.op_attr_mask = UCP_OP_ATTR_FIELD_FLAGS,
                                     .flags = UCP_EP_CLOSE_FLAG_FORCE};
  for (auto& [rank, peer] : peers_) {
    if (peer.endpoint == nullptr) continue;
    void* request =
        ucx_.ucp_ep_close_nbx(std::exchange(peer.endpoint, nullptr), &force);
    if (UCS_PTR_IS_PTR(request)) requests.push_back(request);
  }
  const Deadline deadline = Deadline::After(kAbortTimeout);
  for (void* request : requests) {
    ProgressUntil(deadline, [&] { return !IsInProgress(request); });
    ucx_.ucp_request_free(request);
  }
}

}  // namespace tandem::c10d::ucx
