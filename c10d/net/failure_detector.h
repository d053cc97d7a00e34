#ifndef TANDEM_C10D_NET_FAILURE_DETECTOR_H_
#define TANDEM_C10D_NET_FAILURE_DETECTOR_H_

#include <memory>
#include <optional>
#include <string>
#include <thread>
#include <vector>

#include "absl/status/status.h"
#include "absl/status/statusor.h"
#include "absl/types/span.h"
#include "tandem/c10d/backend.h"
#include "tandem/c10d/net/failure_detector_protocol.h"
#include "tandem/c10d/net/send_backlog.h"
#include "tandem/core/os/fd.h"
#include "tandem/core/threading/mutex.h"

namespace tandem::c10d {

// Learns what becomes of a rank's peers, for backends whose library cannot tell
// a death from a close, pass on a cause, or say whom it waits for.
//
// It has a TCP connection of its own to each peer, so it does not depend on the
// store, and nothing queues behind a large transfer. Its thread notifies the
// event count at any news, and answers the peers while this rank is busy.
//
// Thread-safe.
class FailureDetector {
 public:
  // Connects to every peer. If `event_count` is given, the failure detector
  // notifies it instead of its own.
  static absl::StatusOr<std::unique_ptr<FailureDetector>> Connect(
      BackendContext& context, const std::string& address,
      EventCount* event_count = nullptr);

  ~FailureDetector();

  absl::Span<const Member> members() const { return members_; }
  EventCount& event_count() { return event_count_; }

  // The failure that a peer reported, or else the death of one.
  absl::Status failure() const;
  // The failure that a peer reported. A death alone does not count.
  absl::Status reported_failure() const;
  // Returns the first death of a peer once it is half a second old. By then,
  // what the peer sent before it ended has been used.
  absl::Status OverdueDeath() const;
  // Returns why `rank`, which has left, no longer serves an operation.
  absl::Status ExplainLeaving(int rank) const;
  bool HasClosed(int rank) const;
  // Returns whether `rank`, which must be a peer, has closed or hung up.
  bool HasLeft(int rank) const;
  std::vector<Signature> TakeNotesFrom(int rank);

  void ReportFailure(const absl::Status& cause);
  void ReportClose();
  void SendNote(int rank, const Signature& note);

  // What this rank answers from now on, when it is asked where it is.
  void SetLastCollective(const Signature& signature);

  // As in Backend. It asks every peer where it is, and waits half a second at
  // most. A rank may well be waiting for one that is itself held up, so those
  // that do not answer come first. They were last seen in `last_seen`, or
  // later.
  absl::Status BlameStragglers(const Operation& operation,
                               const std::optional<Signature>& last_seen);

 private:
  struct Peer {
    Fd socket;  // Until it hangs up. Only the thread closes it.
    SendBacklog output;
    failure_detector::PeerStateParser heard;
  };

  FailureDetector(absl::Span<const Member> members, EventCount* event_count);

  void Run();
  void Read(int rank) ABSL_EXCLUSIVE_LOCKS_REQUIRED(mutex_);
  void Post(Peer& peer, const std::string& message)
      ABSL_EXCLUSIVE_LOCKS_REQUIRED(mutex_);
  void QueryPeerProgress() ABSL_LOCKS_EXCLUDED(mutex_);
  static void Flush(Peer& peer);
  static bool IsSilent(const Peer& peer);

  const std::vector<Member> members_;
  EventCount own_event_count_;
  EventCount& event_count_;
  Fd wake_;
  std::thread thread_;

  mutable Mutex mutex_;
  std::vector<Peer> peers_ ABSL_GUARDED_BY(mutex_);  // By rank.
  std::optional<Signature> last_collective_ ABSL_GUARDED_BY(mutex_);
  absl::Status failure_ ABSL_GUARDED_BY(mutex_);
  absl::Status death_ ABSL_GUARDED_BY(mutex_);
  Deadline death_is_overdue_ ABSL_GUARDED_BY(mutex_) = Deadline::Never();
  bool stopping_ ABSL_GUARDED_BY(mutex_) = false;
};

}  // namespace tandem::c10d

#endif  // TANDEM_C10D_NET_FAILURE_DETECTOR_H_
