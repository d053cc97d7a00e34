#include "tandem/c10d/net/transport/stream_transport.h"

#include <sys/epoll.h>

#include <array>
#include <atomic>
#include <utility>
#include <vector>

#include "absl/container/node_hash_map.h"
#include "tandem/c10d/net/transport/framed_stream.h"
#include "tandem/core/os/back_off.h"
#include "tandem/core/status.h"
#include "tandem/core/threading/mutex.h"

namespace tandem::c10d::net {
namespace {

// Passes new connections from the connector's thread to the transport's caller.
//
// Thread-safe.
class Inbox {
 public:
  struct Arrival {
    int peer;
    Channel channel;
    absl::StatusOr<Fd> socket;
  };

  bool empty() const { return is_empty_.load(); }

  // Adds `arrival`, or after Close, drops it.
  void Add(Arrival arrival) {
    const MutexLock lock(mutex_);
    if (is_closed_) return;
    arrivals_.push_back(std::move(arrival));
    is_empty_.store(false);
  }

  std::vector<Arrival> TakeAll() {
    const MutexLock lock(mutex_);
    is_empty_.store(true);
    return std::exchange(arrivals_, {});
  }

  void Close() {
    const MutexLock lock(mutex_);
    is_closed_ = true;
    arrivals_.clear();
  }

 private:
  std::atomic<bool> is_empty_ = true;
  Mutex mutex_;
  std::vector<Arrival> arrivals_ ABSL_GUARDED_BY(mutex_);
  bool is_closed_ ABSL_GUARDED_BY(mutex_) = false;
};

// A poll tries each stream that has messages, on the calling thread. The
// streams are in epoll only while the caller sleeps.
class StreamTransport final : public Transport {
 public:
  StreamTransport(FailureDetector& detector, StreamFactory make_stream)
      : detector_(detector), make_stream_(std::move(make_stream)) {
    for (const Channel channel : {Channel::kCollectives, Channel::kTransfers}) {
      detector.connector().Serve(
          channel, [inbox = inbox_, channel, &detector](
                       int peer, absl::StatusOr<Fd> socket) {
            inbox->Add({peer, channel, std::move(socket)});
            detector.event_count().NotifyAll();
          });
    }
  }

  ~StreamTransport() override { inbox_->Close(); }

  void Post(Message& message) override {
    Links& links = LinksOf(message.channel);
    Link& link = links.by_peer[message.peer];
    link.framed.Post(message);
    if (link.framed.stream() != nullptr) return Activate(links, link);
    // A receive does not connect, or one from any rank would connect to all.
    if (message.sends && !std::exchange(link.has_called, true)) {
      detector_.connector().Connect(message.peer, message.channel);
    }
  }

  absl::StatusOr<bool> Poll(Channel channel) override {
    if (!inbox_->empty()) TakeArrivals();
    TANDEM_RETURN_IF_ERROR(own_error_);
    bool moved = false;
    std::vector<Link*>& active = LinksOf(channel).active;
    for (Link* link : active) {
      TANDEM_ASSIGN_OR_RETURN(const bool link_moved, link->framed.Poll());
      moved |= link_moved;
    }
    std::erase_if(active, [](Link* link) {
      link->is_active = !link->framed.is_idle();
      return !link->is_active;
    });
    return moved;
  }

  absl::Status CheckLink(int peer, Channel channel, bool sends) override {
    // Ask first: a peer's connections are in the inbox before news that it has
    // left.
    const bool has_left = detector_.HasLeft(peer);
    if (!inbox_->empty()) TakeArrivals();
    const auto& by_peer = LinksOf(channel).by_peer;
    if (const auto link = by_peer.find(peer); link != by_peer.end()) {
      TANDEM_RETURN_IF_ERROR(link->second.framed.end(sends));
      if (link->second.framed.stream() != nullptr) return absl::OkStatus();
    }
    return has_left ? absl::UnavailableError("it was never made")
                    : absl::OkStatus();
  }

  void PrepareToSleep(Channel channel) override {
    // A connection that arrives after this notifies the event count itself.
    if (!inbox_->empty()) TakeArrivals();
    for (Link* link : LinksOf(channel).active) {
      const bool writes = link->framed.wants_to_write();
      const bool reads = link->framed.wants_to_read();
      if (!writes && !reads) continue;
      ByteStream& stream = *link->framed.stream();
      own_error_.Update(detector_.connector().loop().Watch(
          stream.socket().get(),
          stream.PrepareToSleep(writes, reads) | EPOLLONESHOT,
          [&event_count = detector_.event_count()] {
            event_count.NotifyAll();
          }));
    }
  }

  void Flush(Deadline deadline) override {
    const BackOff back_off(absl::Microseconds(50), absl::Milliseconds(20));
    for (Links& links : links_) {
      for (auto& [peer, link] : links.by_peer) {
        const ByteStream* const stream = link.framed.stream();
        while (stream != nullptr && !stream->IsFlushed() &&
               !deadline.Expired() && detector_.reported_failure().ok()) {
          back_off.Sleep(deadline);
        }
      }
    }
  }

  void Abort() override {
    inbox_->Close();
    links_ = {};
  }

 private:
  struct Link {
    FramedStream framed;
    bool has_called = false;  // Whether the connector was asked for it.
    bool is_active = false;
  };

  // The links of one channel.
  struct Links {
    absl::node_hash_map<int, Link> by_peer;
    std::vector<Link*> active;  // Those with a stream and with messages.
  };

  Links& LinksOf(Channel channel) {
    return links_[channel == Channel::kCollectives ? 0 : 1];
  }

  static void Activate(Links& links, Link& link) {
    if (!std::exchange(link.is_active, true)) links.active.push_back(&link);
  }

  // Gives the new connections to their links.
  void TakeArrivals() {
    for (auto& [peer, channel, socket] : inbox_->TakeAll()) {
      Links& links = LinksOf(channel);
      Link& link = links.by_peer[peer];
      if (socket.ok()) {
        link.framed.set_stream(make_stream_(peer, *std::move(socket)));
        Activate(links, link);
      } else if (absl::IsUnavailable(socket.status()) ||
                 absl::IsDeadlineExceeded(socket.status())) {
        link.framed.End(absl::UnavailableError(socket.status().message()));
      } else {
        own_error_.Update(socket.status());
      }
    }
  }

  FailureDetector& detector_;
  const StreamFactory make_stream_;
  // The connector's handlers share it, since they outlive this object.
  const std::shared_ptr<Inbox> inbox_ = std::make_shared<Inbox>();
  std::array<Links, 2> links_;
  absl::Status own_error_;  // The first that is no peer's fault.
};

}  // namespace

absl::StatusOr<std::unique_ptr<Transport>> ConnectStreamTransport(
    FailureDetector& detector, absl::Span<const int> neighbours,
    Deadline deadline, StreamFactory make_stream) {
  auto transport =
      std::make_unique<StreamTransport>(detector, std::move(make_stream));
  TANDEM_RETURN_IF_ERROR(detector.connector().ConnectAll(
      neighbours, Channel::kCollectives, deadline));
  return transport;
}

}  // namespace tandem::c10d::net
