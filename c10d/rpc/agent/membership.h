#ifndef TANDEM_C10D_RPC_AGENT_MEMBERSHIP_H_
#define TANDEM_C10D_RPC_AGENT_MEMBERSHIP_H_

#include <cstdint>
#include <map>
#include <optional>
#include <set>
#include <vector>

#include "absl/types/span.h"
#include "tandem/c10d/member.h"
#include "tandem/c10d/rpc/transport/network.h"
#include "tandem/c10d/rpc/wire/tally.h"
#include "tandem/core/threading/mutex.h"

namespace tandem::c10d::rpc::internal {

// What one worker knows of the whole job: which workers are lost, and which
// have reported. It has links to only a few of them, so this news floods: a
// worker repeats whatever is new to it to its relays. Those are its neighbours,
// and any worker that has sent it news. A new relay is first told all so far.
//
// Losses. A worker whose link to a peer ends floods kPeerLost, and everyone who
// hears that ends its own link to the peer. So a loss holds for the whole job,
// even if the peer lives and only one link broke. A lost worker's news is
// ignored, and a worker that hears of its own loss gives up all its links.
//
// Losses could split the relays into islands. So a worker that knows of any
// loss also takes the next remaining rank as a relay. An island borders on a
// loss, so all its workers do that, and the ring of next ranks leads out of it.
// The ring also comes upon any lost worker whose neighbours were lost with it.
//
// Reports. Two kinds of report are needed from every remaining worker, and each
// floods as a Tally:
//
//   kLossReport   The worker has read the last frame of every lost worker, and
//                 all that it had sent by then has been handled. See
//                 reference_counter.h.
//   kIdleReport   The worker is idle in one round of Shutdown. See shutdown.cc.
//
// A tally belongs to an epoch, which is the number of losses that its sender
// knows of, and each new loss starts both tallies afresh. A relay is told of a
// loss before any later tally, so it knows all the losses that the sender does.
// If their epochs are equal, they therefore mean the same workers.
//
// Thread-safe. The methods whose names begin with On are for the I/O thread.
class Membership {
 public:
  // One round of idle reports. Each epoch counts its rounds from 0.
  struct Round {
    uint64_t epoch;
    uint64_t number;
  };

  // `members` and `network` must outlive this object.
  Membership(int rank, absl::Span<const Member> members,
             absl::Span<const int> neighbours, Network& network);

  // Handles a kPeerLost, kLossReport or kIdleReport frame.
  absl::Status OnFrame(int from, const Frame& frame);

  // Handles the end of the link to `peer`, with the `why` of
  // Network::Listener::OnClosed, and floods the loss if it is new. Returns the
  // best known reason for the loss.
  absl::Status OnLinkEnded(int peer, const absl::Status& why);

  // Records that the agent has done all that the loss of `peer` calls for. This
  // worker makes no report between hearing of a loss and this call.
  void OnLossHandled(int peer);

  // These two handle the like-named events of Network::Listener.
  void OnRefused(int peer);
  void OnConfirmed();

  // Records that a peer has found the job quiescent. Nothing floods afterwards.
  void OnQuiescent();

  // Returns the lost workers, once in each epoch, when every remaining worker
  // has sent its kLossReport. Otherwise returns none.
  std::vector<int> TakeReportedLosses();

  // Returns the round that awaits this worker's idle report, if there is one.
  std::optional<Round> RoundToReportIn() const;

  // Adds this worker's report to `round`, unless a loss has ended that round.
  void ReportIdle(Round round, bool was_busy);

  // Returns the other workers that hold the current round up.
  std::vector<int> AwaitedWorkers() const;

  // Returns whether a round has ended in which no worker was busy.
  bool is_quiescent() const;

  // Stops all flooding, because this worker is about to close its links.
  void Stop();

 private:
  // Records and floods the loss of `rank`, unless it is known, and begins a new
  // epoch.
  void LearnOfLoss(int rank, const absl::Status& why)
      ABSL_EXCLUSIVE_LOCKS_REQUIRED(mutex_);

  // Tells the job that this worker is lost because of `why`, and ends all its
  // links with `error`.
  void Withdraw(const absl::Status& why, const absl::Status& error)
      ABSL_EXCLUSIVE_LOCKS_REQUIRED(mutex_);

  // Makes `peer` a relay, unless it is one, and tells it all the news so far.
  void AddRelay(int peer) ABSL_EXCLUSIVE_LOCKS_REQUIRED(mutex_);

  // Makes a relay of the next rank that is not known to have gone.
  void CloseRing() ABSL_EXCLUSIVE_LOCKS_REQUIRED(mutex_);

  // Sends `frame` to every relay.
  void Flood(const Frame& frame) ABSL_EXCLUSIVE_LOCKS_REQUIRED(mutex_);

  // Returns a tally that lacks only the remaining workers.
  Tally NewTally() const ABSL_EXCLUSIVE_LOCKS_REQUIRED(mutex_);

  // Begins round `number` of the current epoch.
  void BeginRound(uint64_t number) ABSL_EXCLUSIVE_LOCKS_REQUIRED(mutex_);

  // Acts on a change to `idle_reports_`: ends the round if it is complete.
  void OnIdleReports() ABSL_EXCLUSIVE_LOCKS_REQUIRED(mutex_);

  // Has the I/O thread flood the tally of `kind` soon. Changes that come
  // together then cost one frame for each relay.
  void FloodTallySoon(Kind kind) ABSL_EXCLUSIVE_LOCKS_REQUIRED(mutex_);

  uint64_t epoch() const ABSL_EXCLUSIVE_LOCKS_REQUIRED(mutex_) {
    return losses_.size();
  }
  int size() const { return static_cast<int>(members_.size()); }

  const int rank_;
  const absl::Span<const Member> members_;
  Network& network_;

  mutable Mutex mutex_;
  std::set<int> relays_ ABSL_GUARDED_BY(mutex_);
  bool is_stopped_ ABSL_GUARDED_BY(mutex_) = false;  // Nothing floods.

  // The reason for each loss, by rank, and the losses that await OnLossHandled.
  std::map<int, absl::Status> losses_ ABSL_GUARDED_BY(mutex_);
  std::set<int> unhandled_ ABSL_GUARDED_BY(mutex_);
  // The peers that have refused a connection.
  std::set<int> refusers_ ABSL_GUARDED_BY(mutex_);

  Tally loss_reports_ ABSL_GUARDED_BY(mutex_);
  // The confirmation that this worker's own kLossReport waits for, if any.
  std::optional<uint64_t> ticket_ ABSL_GUARDED_BY(mutex_);
  // The last epoch whose losses TakeReportedLosses has returned.
  uint64_t taken_epoch_ ABSL_GUARDED_BY(mutex_) = 0;

  // The latest round known to have begun, its reports, and whether any of them
  // says busy.
  uint64_t round_ ABSL_GUARDED_BY(mutex_) = 0;
  Tally idle_reports_ ABSL_GUARDED_BY(mutex_);
  Tally earlier_reports_ ABSL_GUARDED_BY(mutex_);  // Of all rounds before it.
  bool is_round_busy_ ABSL_GUARDED_BY(mutex_) = false;
  bool is_quiescent_ ABSL_GUARDED_BY(mutex_) = false;

  // The kinds of tally for which FloodTallySoon has posted a task.
  std::set<Kind> tallies_to_flood_ ABSL_GUARDED_BY(mutex_);
};

}  // namespace tandem::c10d::rpc::internal

#endif  // TANDEM_C10D_RPC_AGENT_MEMBERSHIP_H_
