#include "tandem/c10d/ucx/transport/ucx_transport.h"

#include <sys/epoll.h>

#include <utility>

#include "tandem/c10d/ucx/transport/worker.h"
#include "tandem/core/status.h"
#include "tandem/core/threading/mutex.h"

namespace tandem::c10d::ucx {
namespace {

// While the caller polls, the connector's thread checks this often whether it
// has stopped.
constexpr absl::Duration kIdleCheckInterval = absl::Milliseconds(10);

// A Worker that the connector's thread drives whenever the transport's caller
// does not. UCX answers its peers only while it is driven, and they need that
// in order to connect and to flush.
//
// Thread-safe.
struct SharedWorker : std::enable_shared_from_this<SharedWorker> {
  explicit SharedWorker(net::FailureDetector& owner) : detector(owner) {}

  // Has the connector's thread call Drive at the worker's next event.
  void AwaitEvent() ABSL_EXCLUSIVE_LOCKS_REQUIRED(mutex) {
    is_being_polled = false;
    const auto drive = [self = shared_from_this()] { self->Drive(); };
    net::EventLoop& loop = detector.connector().loop();
    if (!worker->Arm() ||
        !loop.Watch(worker->event_fd(), EPOLLIN | EPOLLONESHOT, drive).ok()) {
      loop.Post(drive);
    }
  }

  // Runs on the connector's thread. Unless the caller is polling, it lets UCX
  // handle its events and awaits the next.
  void Drive() {
    const MutexLock lock(mutex);
    if (!worker) return;
    if (!std::exchange(is_being_polled, false)) {
      worker->Progress();
      AwaitEvent();
    } else if (!std::exchange(has_timer, true)) {
      const auto check_again = [self = shared_from_this()] { self->OnTimer(); };
      detector.connector().loop().Post(check_again, kIdleCheckInterval);
    }
    detector.event_count().NotifyAll();
  }

  void OnTimer() {
    {
      const MutexLock lock(mutex);
      has_timer = false;
    }
    Drive();
  }

  net::FailureDetector& detector;
  Mutex mutex;
  std::unique_ptr<Worker> worker ABSL_GUARDED_BY(mutex);  // Null at the end.
  // Whether the caller has polled since the last Drive or AwaitEvent.
  bool is_being_polled ABSL_GUARDED_BY(mutex) = false;
  bool has_timer ABSL_GUARDED_BY(mutex) = false;
};

class UcxTransport final : public net::Transport {
 public:
  explicit UcxTransport(std::shared_ptr<SharedWorker> shared)
      : shared_(std::move(shared)) {}

  ~UcxTransport() override { Abort(); }

  // UCX makes a round trip before it sends a large message.
  size_t preferred_message_bytes() const override { return size_t{1} << 20; }

  void Post(net::Message& message) override {
    const MutexLock lock(shared_->mutex);
    shared_->worker->Post(message);
  }

  absl::StatusOr<bool> Poll(net::Channel channel) override {
    const MutexLock lock(shared_->mutex);
    shared_->is_being_polled = true;
    return shared_->worker->Poll(channel);
  }

  absl::Status CheckLink(int peer, net::Channel /*channel*/,
                         bool sends) override {
    const MutexLock lock(shared_->mutex);
    return shared_->worker->CheckLink(peer, sends);
  }

  void PrepareToSleep(net::Channel /*channel*/) override {
    const MutexLock lock(shared_->mutex);
    shared_->AwaitEvent();
  }

  void Flush(Deadline deadline) override {
    // The connector's thread must stay free meanwhile, to hear of peers that
    // leave.
    Detach()->Flush(deadline);
  }

  void Abort() override {
    Detach();
    worker_.reset();
  }

 private:
  // Takes the worker away from the connector's thread, for good.
  Worker* Detach() {
    const MutexLock lock(shared_->mutex);
    if (shared_->worker != nullptr) {
      worker_ = std::move(shared_->worker);
      shared_->detector.connector().loop().Forget(worker_->event_fd());
    }
    return worker_.get();
  }

  const std::shared_ptr<SharedWorker> shared_;
  std::unique_ptr<Worker> worker_;  // Once it is detached.
};

}  // namespace

absl::StatusOr<std::unique_ptr<net::Transport>> ConnectTransport(
    BackendContext& context, const std::string& address,
    net::FailureDetector& detector, absl::Span<const int> neighbours) {
  TANDEM_ASSIGN_OR_RETURN(const Library* ucx, Library::Load());
  auto worker = std::make_unique<Worker>(*ucx, detector);
  TANDEM_RETURN_IF_ERROR(worker->Connect(context, address, neighbours));
  const auto shared = std::make_shared<SharedWorker>(detector);
  const MutexLock lock(shared->mutex);
  shared->worker = std::move(worker);
  shared->AwaitEvent();
  return std::make_unique<UcxTransport>(shared);
}

}  // namespace tandem::c10d::ucx
