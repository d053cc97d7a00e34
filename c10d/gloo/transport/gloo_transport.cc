#include "tandem/c10d/gloo/transport/gloo_transport.h"

#include <algorithm>
#include <array>
#include <atomic>
#include <csignal>
#include <ctime>
#include <deque>
#include <optional>
#include <utility>
#include <vector>

#include "tandem/c10d/algorithms/plan.h"
#include "tandem/c10d/gloo/transport/mesh.h"
#include "tandem/core/executor.h"
#include "tandem/core/future.h"
#include "tandem/core/os/busy_poller.h"
#include "tandem/core/status.h"
#include "tandem/core/threading/mutex.h"

namespace tandem::c10d::gloo {
namespace {

using net::Channel;
using net::Message;

// A collective's message is small if it has at most this many bytes. That
// includes every header, which is the only kind that can be shorter than its
// receive, so both ends of a message agree on whether it is small.
constexpr size_t kMaxSmallBytes =
    algorithms::kMaxHeaderBytes + algorithms::kMaxHeaderPayloadBytes;

bool IsSmall(const Message& message) {
  return message.channel == Channel::kCollectives &&
         message.bytes.size() <= kMaxSmallBytes;
}

// While in scope, discards the SIGPIPE that the calling thread gets if Gloo
// writes to a peer that has died.
class IgnoreSigpipe {
 public:
  IgnoreSigpipe() {
    sigemptyset(&sigpipe_);
    sigaddset(&sigpipe_, SIGPIPE);
    pthread_sigmask(SIG_BLOCK, &sigpipe_, &mask_before_);
  }
  IgnoreSigpipe(const IgnoreSigpipe&) = delete;
  IgnoreSigpipe& operator=(const IgnoreSigpipe&) = delete;

  ~IgnoreSigpipe() {
    if (sigismember(&mask_before_, SIGPIPE) == 1) return;
    const timespec no_wait = {};
    sigtimedwait(&sigpipe_, nullptr, &no_wait);
    pthread_sigmask(SIG_SETMASK, &mask_before_, nullptr);
  }

 private:
  sigset_t sigpipe_;
  sigset_t mask_before_;
};

// The caller posts messages to Gloo, but cannot poll them: Gloo can only be
// waited for, and one buffer at a time. So threads do the waiting, each for the
// messages of one queue in their order, and Poll collects what they have seen
// complete.
//
// All messages of collectives share a queue, since none of them depends on a
// later one. Sends and receives have a queue for each peer and direction.
//
// Gloo sends nothing until it has heard that the receive is posted. To save
// small messages that delay, a receive into a buffer is always posted for each
// peer.
class GlooTransport final : public net::Transport {
 public:
  explicit GlooTransport(net::FailureDetector& detector)
      : detector_(detector),
        rank_(detector.connector().rank()),
        ranks_(static_cast<int>(detector.members().size())),
        collective_thread_(1),
        transfer_threads_(2 * ranks_),
        small_(ranks_),
        queues_(1 + 2 * ranks_) {}

  ~GlooTransport() override { Abort(); }

  absl::Status Connect(BackendContext& context, const std::string& address) {
    // Later on, a collective could not be told that its thread was refused.
    TANDEM_RETURN_IF_ERROR(collective_thread_->StartFirstThread());
    TANDEM_ASSIGN_OR_RETURN(mesh_, Mesh::Connect(context, address, detector_));
    const IgnoreSigpipe ignore_sigpipe;
    for (int peer = 0; peer < ranks_; ++peer) {
      if (peer == rank_) continue;
      mesh_->Send(peer, Mesh::Slot::kGoodbye, {});
      ExpectSmall(peer);
    }
    return absl::OkStatus();
  }

  // Each message takes a round trip, and wakes several threads.
  size_t preferred_message_bytes() const override { return size_t{1} << 20; }

  void Post(Message& message) override { unposted_.push_back(&message); }

  absl::StatusOr<bool> Poll(Channel channel) override {
    if (!unposted_.empty()) TANDEM_RETURN_IF_ERROR(PostAll());
    if (!has_news_[IndexOf(channel)].load()) {
      // The threads that move the messages never preempt one that spins, so
      // yield. On a busy core that must soon stop, or it delays the check of
      // the peers.
      busy_poller_.YieldAndKeepPolling();
      return false;
    }
    const MutexLock lock(mutex_);
    TANDEM_RETURN_IF_ERROR(own_error_);
    has_news_[IndexOf(channel)].store(false);
    std::vector<Message*>& completed = completed_[IndexOf(channel)];
    for (Message* message : completed) message->done = true;
    completed.clear();
    return true;
  }

  // That a peer has left counts only once a wait for it has failed. Until then
  // a thread may still be taking what it sent.
  absl::Status CheckLink(int peer, Channel channel, bool sends) override {
    {
      const MutexLock lock(mutex_);
      if (queues_[QueueOf(peer, channel, sends)].broken_peer != peer) {
        return absl::OkStatus();
      }
    }
    return absl::UnavailableError(mesh_->ErrorOf(peer).message());
  }

  // The threads notify in any case.
  void PrepareToSleep(Channel /*channel*/) override { AbandonLeavers(); }

  // A send is done when the kernel has it, and Gloo closes by a reset, which
  // discards what the kernel has. So each rank sent every other a goodbye when
  // it connected, which is received only now. A peer answers that receive after
  // it has read all that came before, and needs no thread for it but Gloo's.
  void Flush(Deadline deadline) override {
    deadline = std::min(deadline, Deadline::After(net::kMaxBlindFlush));
    const Future<> flushed = Future<>().Then(*collective_thread_, [this] {
      std::vector<Mesh::Ticket> tickets;
      for (int peer = 0; peer < ranks_; ++peer) {
        if (peer == rank_) continue;
        tickets.push_back(mesh_->Receive(peer, Mesh::Slot::kGoodbye, {}));
      }
      for (const Mesh::Ticket ticket : tickets) mesh_->Await(ticket);
    });
    while (!flushed.WaitFor(absl::Milliseconds(50)) && !deadline.Expired() &&
           detector_.reported_failure().ok()) {
      AbandonLeavers();
    }
  }

  void Abort() override {
    if (mesh_ != nullptr) mesh_->Interrupt();
    collective_thread_.reset();
    transfer_threads_.reset();
    mesh_.reset();
  }

 private:
  // The messages that one thread waits for.
  struct Queue {
    std::deque<std::pair<Message*, std::optional<Mesh::Ticket>>> posted;
    bool has_thread = false;
    // The peer of a wait that has failed. The queue never moves after that.
    std::optional<int> broken_peer;
  };

  // The receive that awaits a peer's next small message.
  struct SmallReceive {
    std::array<std::byte, kMaxSmallBytes> buffer;
    Mesh::Ticket ticket;
  };

  void ExpectSmall(int peer) {
    small_[peer].ticket = mesh_->Receive(peer, Mesh::Slot::kSmall,
                                         absl::MakeSpan(small_[peer].buffer));
  }

  // Gives `message` to Gloo. A small receive is there already, and has no
  // ticket.
  std::optional<Mesh::Ticket> Start(const Message& message) {
    const auto slot = IsSmall(message)
                          ? Mesh::Slot::kSmall
                          : static_cast<Mesh::Slot>(IndexOf(message.channel));
    if (message.sends) return mesh_->Send(message.peer, slot, message.bytes);
    if (IsSmall(message)) return std::nullopt;
    return mesh_->Receive(message.peer, slot, message.bytes);
  }

  static size_t IndexOf(Channel channel) {
    return channel == Channel::kCollectives ? 0 : 1;
  }

  static size_t QueueOf(int peer, Channel channel, bool sends) {
    return channel == Channel::kCollectives ? 0
                                            : 1 + 2 * peer + (sends ? 1 : 0);
  }

  void AbandonLeavers() {
    mesh_->Abandon([&](int peer) { return detector_.HasLeft(peer); });
  }

  // Gives Gloo the messages in `unposted_`, and sees that each has a thread.
  absl::Status PostAll() {
    busy_poller_.StartPolling();
    const IgnoreSigpipe ignore_sigpipe;
    std::vector<std::optional<Mesh::Ticket>> tickets;
    tickets.reserve(unposted_.size());
    for (const Message* message : unposted_) tickets.push_back(Start(*message));
    const MutexLock lock(mutex_);
    auto ticket = tickets.begin();
    for (Message* message : std::exchange(unposted_, {})) {
      const size_t index =
          QueueOf(message->peer, message->channel, message->sends);
      queues_[index].posted.emplace_back(message, *ticket++);
      if (std::exchange(queues_[index].has_thread, true)) continue;
      Task task = [this, index, channel = message->channel] {
        const absl::Status status =
            CatchExceptions([&] { return AwaitQueue(index, channel); });
        if (!status.ok()) ReportOwnError(status, channel);
      };
      TANDEM_RETURN_IF_ERROR(
          (index == 0 ? collective_thread_ : transfer_threads_)
              ->TryExecute(task));
    }
    return absl::OkStatus();
  }

  // Waits for the messages of a queue until it is empty or a wait fails.
  // Returns an error only if this rank is short of something.
  absl::Status AwaitQueue(size_t index, Channel channel) {
    while (true) {
      std::pair<Message*, std::optional<Mesh::Ticket>> next;
      {
        const MutexLock lock(mutex_);
        Queue& queue = queues_[index];
        queue.has_thread = !queue.posted.empty();
        if (!queue.has_thread) return absl::OkStatus();
        next = queue.posted.front();
        queue.posted.pop_front();
      }
      const int peer = next.first->peer;
      const bool has_moved =
          mesh_->Await(next.second ? *next.second : small_[peer].ticket);
      if (has_moved && !next.second) {
        const Bytes target = next.first->bytes;
        std::copy_n(small_[peer].buffer.begin(), target.size(), target.begin());
        ExpectSmall(peer);
      }
      if (!has_moved && absl::IsResourceExhausted(mesh_->ErrorOf(peer))) {
        return mesh_->ErrorOf(peer);
      }
      {
        const MutexLock lock(mutex_);
        if (has_moved) {
          completed_[IndexOf(channel)].push_back(next.first);
        } else {
          queues_[index].broken_peer = peer;
        }
        has_news_[IndexOf(channel)].store(true);
      }
      detector_.event_count().NotifyAll();
      if (!has_moved) return absl::OkStatus();
    }
  }

  void ReportOwnError(const absl::Status& error, Channel channel) {
    {
      const MutexLock lock(mutex_);
      own_error_.Update(error);
      has_news_[IndexOf(channel)].store(true);
    }
    detector_.event_count().NotifyAll();
  }

  net::FailureDetector& detector_;
  const int rank_;
  const int ranks_;
  // Abort ends these three.
  std::optional<ThreadPool> collective_thread_;
  std::optional<ThreadPool> transfer_threads_;
  std::unique_ptr<Mesh> mesh_;

  // Posting waits for the next poll, so that SIGPIPE is blocked once for
  // several.
  std::vector<Message*> unposted_;
  BusyPoller busy_poller_{absl::Microseconds(200)};
  // By peer. After Connect, only the thread of the collectives uses it.
  std::vector<SmallReceive> small_;

  Mutex mutex_;
  std::vector<Queue> queues_ ABSL_GUARDED_BY(mutex_);  // Indexed by QueueOf.
  absl::Status own_error_ ABSL_GUARDED_BY(mutex_);
  // Both are indexed by IndexOf. The flag saves a poll the lock.
  std::array<std::vector<Message*>, 2> completed_ ABSL_GUARDED_BY(mutex_);
  std::array<std::atomic<bool>, 2> has_news_ = {};
};

}  // namespace

absl::StatusOr<std::unique_ptr<net::Transport>> ConnectTransport(
    BackendContext& context, const std::string& address,
    net::FailureDetector& detector) {
  auto transport = std::make_unique<GlooTransport>(detector);
  TANDEM_RETURN_IF_ERROR(transport->Connect(context, address));
  return transport;
}

}  // namespace tandem::c10d::gloo
