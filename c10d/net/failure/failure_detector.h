#ifndef TANDEM_C10D_NET_FAILURE_FAILURE_DETECTOR_H_
#define TANDEM_C10D_NET_FAILURE_FAILURE_DETECTOR_H_

#include <functional>
#include <memory>
#include <optional>
#include <string_view>
#include <vector>

#include "absl/container/flat_hash_map.h"
#include "absl/status/status.h"
#include "absl/status/statusor.h"
#include "absl/types/span.h"
#include "tandem/c10d/backend.h"
#include "tandem/c10d/net/connection/connector.h"
#include "tandem/c10d/net/connection/send_backlog.h"
#include "tandem/c10d/net/failure/failure_protocol.h"
#include "tandem/core/os/fd.h"
#include "tandem/core/threading/mutex.h"

namespace tandem::c10d::net {

// Learns what becomes of a rank's peers: which have died, closed or been cut
// off, why the group has failed, and who holds an operation up.
//
// It runs FailureProtocol on control connections to the rank's neighbours in
// Topology::Flat, of which there are about log N, and to any peer that it is
// told to Watch. Those connections carry no bulk data and do not depend on the
// store. The connector's thread serves them, so it answers while the rank is
// busy, and it notifies event_count() at any news.
//
// A host that vanishes is found by TCP keepalive. The kernel answers that for a
// stopped process, which therefore does not count as lost.
//
// Thread-safe.
class FailureDetector {
 public:
  // Returns how many descriptors Connect needs in a group of `ranks`, those of
  // the connector included.
  static size_t DescriptorsFor(int ranks);

  // Creates the rank's Connector, and connects to its neighbours. Every rank
  // must call it.
  static absl::StatusOr<std::unique_ptr<FailureDetector>> Connect(
      BackendContext& context, const Connector::Options& options);

  ~FailureDetector() { connector_->Stop(); }

  Connector& connector() { return *connector_; }
  absl::Span<const Member> members() const { return connector_->members(); }
  EventCount& event_count() { return event_count_; }

  // Connects to `peer`, if need be, so that its close becomes known. A death
  // becomes known anyway.
  void Watch(int peer);

  // Returns the failure that a peer has reported, or the loss of a host. A
  // death alone does not count, since the rank may have done all its part.
  absl::Status reported_failure() const;

  // Returns reported_failure(), or else the first death of a peer.
  absl::Status failure() const;

  // Returns the first death of a peer once it is half a second old. By then,
  // what the peer sent before it ended has been used.
  absl::Status OverdueDeath() const;

  // HasClosed returns whether `peer` is known to have closed the group, and
  // HasLeft whether it is known to have done that or to have ended.
  bool HasClosed(int peer) const;
  bool HasLeft(int peer) const;

  // Returns why `peer` no longer serves an operation: reported_failure(), its
  // death or its close. Returns OK if that is not known yet.
  absl::Status ExplainLeaving(int peer) const;

  // ReportFailure tells every rank `cause`, unless they are being told another.
  // ReportClose tells the peers that watch this rank. Both write at once, so
  // the process may exit next.
  void ReportFailure(const absl::Status& cause);
  void ReportClose();

  // SendNote watches `peer` and sends it up to kMaxMessageBytes, which arrive
  // before any later report of this rank's on that link. TakeNotes returns the
  // notes that have arrived, oldest first.
  void SendNote(int peer, std::string_view bytes);
  std::vector<FailureProtocol::Note> TakeNotes();

  // Has the connector's thread call `handler`, with no lock held, whenever
  // there may be notes to take. The handler must not block.
  void SetNoteHandler(std::function<void()> handler);

  // Sets what this rank answers from now on, when it is asked how far it is.
  void SetLastCollective(const Signature& signature);

  // Implements Backend::BlameStragglers. It asks every rank how far it has got,
  // and waits half a second at most. A rank may well be waiting for one that is
  // itself held up, so those that do not answer come first. They are said to
  // have been last seen in `last_seen`.
  absl::Status BlameStragglers(const Operation& operation,
                               const std::optional<Signature>& last_seen);

 private:
  struct Connection {
    Fd socket;  // Not open until it is made, nor once it has ended.
    SendBacklog output;
    // The errno of the first send that failed. A socket reports its error only
    // once, so a receive then sees just the end of the stream.
    int send_error = 0;
  };

  explicit FailureDetector(std::unique_ptr<Connector> connector);

  // Queues `bytes` for `peer`, and writes what its socket takes.
  void Send(int peer, std::string_view bytes)
      ABSL_EXCLUSIVE_LOCKS_REQUIRED(mutex_);

  // The handlers of a new connection, and of a socket that is ready.
  void OnConnected(int peer, absl::StatusOr<Fd> socket);
  void OnReady(int peer);

  // Ends the connection to `peer`, whose socket has failed with the errno
  // `error_number` or, with 0, has been closed.
  void Disconnect(int peer, int error_number)
      ABSL_EXCLUSIVE_LOCKS_REQUIRED(mutex_);

  // Disconnects the peers that have not acknowledged data for too long, and
  // schedules its own next call. Keepalive covers only idle connections.
  void CheckAcknowledgements();

  // Starts the timers that the protocol's latest news calls for, and notifies
  // the event count.
  void OnNews() ABSL_EXCLUSIVE_LOCKS_REQUIRED(mutex_);

  const std::unique_ptr<Connector> connector_;
  EventCount event_count_;
  // Only the connector's thread uses this.
  std::function<void()> note_handler_ = [] {};

  mutable Mutex mutex_;
  FailureProtocol protocol_ ABSL_GUARDED_BY(mutex_);
  absl::flat_hash_map<int, Connection> connections_ ABSL_GUARDED_BY(mutex_);
  std::optional<Deadline> death_is_overdue_ ABSL_GUARDED_BY(mutex_);
  bool awaits_answers_ ABSL_GUARDED_BY(mutex_) = false;
};

}  // namespace tandem::c10d::net

#endif  // TANDEM_C10D_NET_FAILURE_FAILURE_DETECTOR_H_
