#include "tandem/c10d/rpc/agent/membership.h"

#include <utility>

#include "tandem/c10d/fault.h"
#include "tandem/core/status.h"

namespace tandem::c10d::rpc::internal {
namespace {

// Returns the frame that says that `rank` is lost because of `why`.
Frame LossFrame(int rank, const absl::Status& why) {
  constexpr size_t kMaxReasonBytes = 1024;
  return {Kind::kPeerLost, static_cast<uint64_t>(rank), 0,
          EncodeStatus(why, kMaxReasonBytes)};
}

}  // namespace

Membership::Membership(int rank, absl::Span<const Member> members,
                       absl::Span<const int> neighbours, Network& network)
    : rank_(rank),
      members_(members),
      network_(network),
      relays_(neighbours.begin(), neighbours.end()),
      loss_reports_(size()),
      idle_reports_(size()),
      earlier_reports_(size()) {}

absl::Status Membership::OnFrame(int from, const Frame& frame) {
  if (frame.unallocated_bytes > 0) return ResourceExhausted("out of memory");
  const MutexLock lock(mutex_);
  if (is_stopped_ || losses_.contains(from)) return absl::OkStatus();
  AddRelay(from);
  if (frame.kind == Kind::kPeerLost) {
    const absl::Status why = DecodeStatus(frame.body);
    if (why.ok() || frame.id >= members_.size()) {
      return DataLoss("its news of a loss is damaged");
    }
    if (std::cmp_equal(frame.id, rank_)) {
      Withdraw(why, absl::AbortedError(absl::StrFormat(
                        "the job took rank %d for lost", rank_)));
    } else {
      LearnOfLoss(static_cast<int>(frame.id), why);
    }
    return absl::OkStatus();
  }
  if (frame.body.size() != idle_reports_.bytes().size()) {
    return DataLoss("its tally is damaged");
  }
  if (frame.id != epoch()) return absl::OkStatus();
  if (frame.kind == Kind::kLossReport) {
    if (loss_reports_.Merge(frame.body)) FloodTallySoon(Kind::kLossReport);
    return absl::OkStatus();
  }
  // A later round has begun only if the current one was complete and busy.
  const uint64_t round = frame.detail / 2;
  if (round > round_) BeginRound(round);
  if (round == round_ && idle_reports_.Merge(frame.body)) {
    is_round_busy_ |= frame.detail % 2 != 0;
    OnIdleReports();
  }
  return absl::OkStatus();
}

absl::Status Membership::OnLinkEnded(int peer, const absl::Status& why) {
  const MutexLock lock(mutex_);
  if (const auto known = losses_.find(peer); known != losses_.end()) {
    // The peer's own word that it has shut down counts for more than news.
    return absl::IsCancelled(why) ? why : known->second;
  }
  if (is_stopped_) return why;
  if (absl::IsResourceExhausted(why)) {
    // The fault is this worker's, so the peer must not be lost to the job.
    Withdraw(absl::AbortedError("it ran out of memory"), why);
    return why;
  }
  LearnOfLoss(peer, why);
  // It is the kernel that answers for a worker, so its whole host is lost.
  if (absl::IsDeadlineExceeded(why) &&
      !members_[peer].IsLocalTo(members_[rank_])) {
    for (int other = 0; other < size(); ++other) {
      if (members_[other].IsLocalTo(members_[peer])) LearnOfLoss(other, why);
    }
  }
  return why;
}

void Membership::OnLossHandled(int peer) {
  const MutexLock lock(mutex_);
  if (unhandled_.erase(peer) > 0 && unhandled_.empty()) {
    ticket_ = network_.RequestConfirmation();
  }
}

void Membership::OnRefused(int peer) {
  const MutexLock lock(mutex_);
  refusers_.insert(peer);
  if (!is_stopped_ && !losses_.empty()) CloseRing();
}

void Membership::OnConfirmed() {
  const MutexLock lock(mutex_);
  if (!ticket_ || !network_.Unconfirmed(*ticket_).empty()) return;
  ticket_.reset();
  loss_reports_.Add(rank_);
  FloodTallySoon(Kind::kLossReport);
}

void Membership::OnQuiescent() {
  const MutexLock lock(mutex_);
  is_quiescent_ = true;
  is_stopped_ = true;
}

std::vector<int> Membership::TakeReportedLosses() {
  std::vector<int> lost;
  const MutexLock lock(mutex_);
  if (taken_epoch_ == epoch() || !loss_reports_.IsComplete()) return lost;
  lost.reserve(losses_.size());
  for (const auto& [rank, why] : losses_) lost.push_back(rank);
  taken_epoch_ = epoch();
  return lost;
}

std::optional<Membership::Round> Membership::RoundToReportIn() const {
  const MutexLock lock(mutex_);
  if (!unhandled_.empty() || idle_reports_.Contains(rank_)) return std::nullopt;
  return Round{epoch(), round_};
}

void Membership::ReportIdle(Round round, bool was_busy) {
  const MutexLock lock(mutex_);
  if (round.epoch != epoch() || round.number != round_) return;
  idle_reports_.Add(rank_);
  is_round_busy_ |= was_busy;
  OnIdleReports();
}

std::vector<int> Membership::AwaitedWorkers() const {
  std::vector<int> awaited;
  const MutexLock lock(mutex_);
  // A worker that has never reported holds up all the others, whose reports a
  // loss may just have wiped out.
  for (int rank = 0; rank < size(); ++rank) {
    if (rank != rank_ && !idle_reports_.Contains(rank) &&
        !earlier_reports_.Contains(rank)) {
      awaited.push_back(rank);
    }
  }
  if (!awaited.empty()) return awaited;
  for (int rank = 0; rank < size(); ++rank) {
    if (rank != rank_ &&
        (!idle_reports_.Contains(rank) || unhandled_.contains(rank))) {
      awaited.push_back(rank);
    }
  }
  return awaited;
}

bool Membership::is_quiescent() const {
  const MutexLock lock(mutex_);
  return is_quiescent_;
}

void Membership::Stop() {
  const MutexLock lock(mutex_);
  is_stopped_ = true;
}

void Membership::LearnOfLoss(int rank, const absl::Status& why) {
  if (!losses_.emplace(rank, why).second) return;
  unhandled_.insert(rank);
  relays_.erase(rank);
  ticket_.reset();
  loss_reports_ = NewTally();
  BeginRound(0);
  network_.Disconnect(rank, why);
  if (is_stopped_) return;
  const Frame news = LossFrame(rank, why);
  // A peer that is cut off may be alive. If it only saw the hang-up, it would
  // tell the job that this worker had died.
  if (!absl::IsCancelled(why) && !absl::IsUnavailable(why)) {
    network_.link(rank)->Send(news, /*connects=*/false);
  }
  Flood(news);
  CloseRing();
}

void Membership::Withdraw(const absl::Status& why, const absl::Status& error) {
  const Frame news = LossFrame(rank_, why);
  is_stopped_ = true;
  for (int peer = 0; peer < size(); ++peer) {
    if (peer == rank_) continue;
    network_.link(peer)->Send(news, /*connects=*/false);
    LearnOfLoss(peer, error);
  }
}

void Membership::AddRelay(int peer) {
  if (!relays_.insert(peer).second) return;
  for (const auto& [rank, why] : losses_) {
    network_.link(peer)->Send(LossFrame(rank, why));
  }
  FloodTallySoon(Kind::kLossReport);
  FloodTallySoon(Kind::kIdleReport);
}

void Membership::CloseRing() {
  for (int step = 1; step < size(); ++step) {
    const int next = (rank_ + step) % size();
    if (!losses_.contains(next) && !refusers_.contains(next)) {
      return AddRelay(next);
    }
  }
}

void Membership::Flood(const Frame& frame) {
  for (const int relay : relays_) network_.link(relay)->Send(frame);
}

Tally Membership::NewTally() const {
  Tally tally(size());
  for (const auto& [rank, why] : losses_) tally.Add(rank);
  return tally;
}

void Membership::BeginRound(uint64_t number) {
  earlier_reports_.Merge(idle_reports_.bytes());
  idle_reports_ = NewTally();
  round_ = number;
  is_round_busy_ = false;
  // Even with no report in it, a later round tells that the last one is over.
  if (number > 0) FloodTallySoon(Kind::kIdleReport);
}

void Membership::OnIdleReports() {
  if (!idle_reports_.IsComplete()) return FloodTallySoon(Kind::kIdleReport);
  if (is_round_busy_) return BeginRound(round_ + 1);
  // The relays learn of it from this worker's kShutdown.
  is_quiescent_ = true;
  is_stopped_ = true;
}

void Membership::FloodTallySoon(Kind kind) {
  if (is_stopped_ || tallies_to_flood_.contains(kind)) return;
  network_.Post([this, kind] {
    const MutexLock lock(mutex_);
    tallies_to_flood_.erase(kind);
    if (is_stopped_) return;
    if (kind == Kind::kLossReport) {
      Flood({kind, epoch(), 0, loss_reports_.bytes()});
    } else {
      Flood({kind, epoch(), (2 * round_) + (is_round_busy_ ? 1 : 0),
             idle_reports_.bytes()});
    }
  });
  tallies_to_flood_.insert(kind);
}

}  // namespace tandem::c10d::rpc::internal
