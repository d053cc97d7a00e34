#ifndef TANDEM_C10D_NET_CONNECTION_CONNECTOR_H_
#define TANDEM_C10D_NET_CONNECTION_CONNECTOR_H_

#include <array>
#include <atomic>
#include <cstdint>
#include <functional>
#include <map>
#include <memory>
#include <optional>
#include <string>
#include <string_view>
#include <utility>
#include <vector>

#include "absl/container/flat_hash_map.h"
#include "absl/container/flat_hash_set.h"
#include "absl/status/status.h"
#include "absl/status/statusor.h"
#include "absl/types/span.h"
#include "tandem/c10d/backend.h"
#include "tandem/c10d/net/connection/event_loop.h"
#include "tandem/c10d/net/connection/handshake.h"  // IWYU pragma: export
#include "tandem/core/os/back_off.h"
#include "tandem/core/os/fd.h"
#include "tandem/core/threading/mutex.h"

namespace tandem::c10d::net {

// Opens the connections between one rank and its peers, when they are first
// needed. It listens for as long as it exists, and knows every peer's address,
// so a late connection needs no store.
//
// Two ranks get at most one connection for each Channel, whichever of them
// calls. If both call at once, the higher rank's call wins. A connection that
// breaks is never replaced. Each side presents the other's secret before a
// socket is handed out; any other caller is dropped, with a line on stderr.
//
// All the work is done on the thread of loop(), which the users of the
// connections share. Thread-safe.
class Connector {
 public:
  struct Options {
    // The numeric address on which to listen for TCP, or empty for none.
    std::string address;
    // Whether ranks on one host connect by local sockets, and not by TCP.
    bool uses_local_sockets = false;
    // The name of the backend, which must be the same on all ranks. Every
    // backend starts with a Connector, so this is where a mixture is refused.
    std::string backend;
    EventLoop::Options loop;
  };

  // Is given each connection of one channel, or the reason why a call to `peer`
  // failed. It runs on the loop's thread, at most once for each peer unless
  // it calls AllowRetry. An error is one of these:
  //
  //   Unavailable        nobody listens any more, so the peer has left
  //   DeadlineExceeded   the network does not reach the peer
  //   any other          this rank's own fault, such as a lack of descriptors
  using Handler = std::function<void(int peer, absl::StatusOr<Fd> socket)>;

  // The descriptors that a Connector needs besides its connections: two
  // listeners, two for the loop, and one for a call that loses a tie.
  static constexpr size_t kOwnDescriptors = 5;

  // Starts to listen, and exchanges addresses with all ranks through `context`.
  // Every rank must call it.
  static absl::StatusOr<std::unique_ptr<Connector>> Create(
      BackendContext& context, const Options& options);

  ~Connector() { Stop(); }

  int rank() const { return rank_; }
  absl::Span<const Member> members() const { return members_; }
  EventLoop& loop() { return *loop_; }

  // Returns whether connections to `peer` are local sockets.
  bool IsLocal(int peer) const;

  // Sets the handler of `channel`, once. Connections that peers have already
  // made are kept for it.
  void Serve(Channel channel, Handler handler);

  // Starts to connect to `peer`, unless that has been done or begun. A peer
  // that is stopped is waited for without limit.
  void Connect(int peer, Channel channel);

  // Forgets that a call to `peer` has failed, so that either rank may call
  // again. Only the handler that is being given the error may call this.
  void AllowRetry(int peer, Channel channel) {
    settled_.erase({peer, channel});
  }

  // Connects to all of `peers`, each of which must list this rank in a like
  // call, and blocks until the handler has had every connection. It is for the
  // creation of a group.
  absl::Status ConnectAll(absl::Span<const int> peers, Channel channel,
                          Deadline deadline);

  // Returns an error if this rank could not accept a connection, as for lack of
  // descriptors. The caller goes on waiting, and is accepted when possible.
  absl::Status accept_error() const;

  // Stops the loop, so that no handler runs afterwards, and stops listening.
  // The requirements of EventLoop::Stop apply.
  void Stop();

 private:
  using Key = std::pair<int, Channel>;  // A peer and a channel.

  // This rank's attempts to reach one peer, since its call of Connect.
  struct Call {
    BackOff back_off;
    Deadline deadline;
    bool was_renewed = false;  // Whether the deadline has been moved once.
  };

  // A socket whose handshake is under way.
  struct Handshake {
    Fd socket;
    std::optional<Key> callee;  // Empty if the other side has called.
    bool has_sent = false;      // Whether this rank's Hello is on its way.
    Hello received = {};
    size_t received_bytes = 0;
  };

  Connector(int rank, absl::Span<const Member> members)
      : rank_(rank), members_(members.begin(), members.end()) {}

  // Parses all ranks' `records` into `listings_`, and checks that they fit.
  absl::Status ReadListings(absl::Span<const std::string> records);

  // Has the loop call Accept once, when a caller waits on the local or the TCP
  // listener. Does nothing if there is no such listener.
  absl::Status AwaitCaller(bool is_local);

  // The remaining methods run on the loop's thread.

  // Makes one attempt at the Call for `key`.
  void Dial(Key key);
  // Dials again after a pause, or fails the Call with `reason` if it has run
  // out of time.
  void Redial(Key key, std::string_view reason);
  // Handles an attempt that the network did not carry. While the group forms,
  // that is most likely a wrong address, and fails the Call. Later it may be a
  // short outage.
  void OnUnreachable(Key key, std::string_view reason);
  // Ends the Call for `key` with an error of `code`, which gives `reason`.
  void FailCall(Key key, absl::StatusCode code, std::string_view reason);

  // Accepts one caller, and awaits the next.
  void Accept(bool is_local);
  // Drops the caller that has been silent for longest. Returns false if there
  // is none.
  bool DropOldestCaller(std::string_view reason);

  // Watches `socket` until its handshake ends or runs out of time.
  void BeginHandshake(Fd socket, std::optional<Key> callee);
  // Sends and receives what it can of handshake `id`, and ends it if it can.
  void ContinueHandshake(uint64_t id);
  // Removes handshake `id`, and returns it.
  Handshake TakeHandshake(uint64_t id);
  // Ends a handshake in which the other side's whole Hello has arrived.
  void FinishHandshake(Handshake handshake);
  // Ends a handshake whose socket has failed with the errno `error_number`, or
  // with 0, has been closed.
  void AbandonHandshake(const Handshake& handshake, int error_number);

  // Sends this rank's Hello for `key`, and returns 0 or the errno.
  int SendHello(const Fd& socket, Key key) const;
  // Writes a line about a dropped caller to stderr, for the first few.
  void LogStranger(std::string_view reason);
  // Gives `socket` to the channel's handler, or keeps it until there is one.
  void Deliver(Key key, absl::StatusOr<Fd> socket);

  const int rank_;
  const std::vector<Member> members_;
  std::vector<Listing> listings_;  // By rank. Constant after Create.
  std::unique_ptr<EventLoop> loop_;
  std::atomic<bool> is_forming_ = false;  // Whether a ConnectAll is under way.

  // Only the loop's thread uses these, until it stops.
  Fd tcp_listener_;
  Fd local_listener_;
  std::array<Handler, kNumChannels> handlers_;
  std::vector<std::pair<Key, absl::StatusOr<Fd>>> unclaimed_;
  absl::flat_hash_map<Key, Call> calls_;
  std::map<uint64_t, Handshake> handshakes_;  // By id, so oldest first.
  uint64_t next_handshake_id_ = 0;
  size_t num_callers_ = 0;  // The handshakes that have no `callee`.
  int num_strangers_ = 0;
  // The keys that have been given a connection or an error.
  absl::flat_hash_set<Key> settled_;

  mutable Mutex mutex_;
  // The outcomes of those of `settled_` that their handler has seen.
  absl::flat_hash_map<Key, absl::Status> delivered_ ABSL_GUARDED_BY(mutex_);
  absl::Status accept_error_ ABSL_GUARDED_BY(mutex_);
  EventCount changed_;  // Notified when either of the last two changes.
};

}  // namespace tandem::c10d::net

#endif  // TANDEM_C10D_NET_CONNECTION_CONNECTOR_H_
