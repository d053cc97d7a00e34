// Implements the methods of Rendezvous (rendezvous.h) that find out which rank
// is to blame when a group's creation stalls or fails.

#include <algorithm>

#include "tandem/c10d/fault.h"
#include "tandem/c10d/rendezvous/rendezvous.h"
#include "tandem/core/status.h"

namespace tandem::c10d {
namespace {

// Returns whether `error` is of a kind that a lost rank causes in others.
bool MayBeASymptom(const absl::Status& error) {
  return absl::IsUnavailable(error) || absl::IsDeadlineExceeded(error);
}

}  // namespace

absl::Status Rendezvous::Diagnose(const absl::Status& error) {
  constexpr absl::Duration kPingTimeout = absl::Milliseconds(500);
  const MutexLock lock(leave_mutex_);
  if (error.ok() || store_ == nullptr) return error;
  absl::Status store_status = store_->Wait({}, kPingTimeout);
  if (store_status.ok()) {
    if (!vote_) return error;
    const absl::Status report = Annotate(error, self_.Describe());
    // Before barrier 0 no rank waits for another, so one that has not arrived
    // has only itself to blame.
    if (!MayBeASymptom(error) ||
        (barriers_passed_ == 0 && absl::IsDeadlineExceeded(error) &&
         !RanksAtFault(error).empty())) {
      vote_->Propose(report).IgnoreError();
      return error;
    }
    store_status = VoteOnCause(report);
    if (store_status.ok() && vote_->known_cause() == report) return error;
  }
  store_is_lost_ = !store_status.ok();
  if (!MayBeASymptom(error)) return error;
  if (vote_) TANDEM_RETURN_IF_ERROR(vote_->known_cause());
  // A host may close the store because another rank has died. With any other
  // loss of the store, the ranks that have ended may just have given up first.
  if (store_rank_ && absl::IsUnavailable(store_status)) {
    TANDEM_RETURN_IF_ERROR(CheckAlive());
  }
  const bool blames_the_host =
      store_rank_ && RanksAtFault(error) == std::vector{*store_rank_};
  return blames_the_host ? error : BlameStoreHost(store_status);
}

absl::Status Rendezvous::VoteOnCause(const absl::Status& report) {
  TANDEM_RETURN_IF_ERROR(vote_->MarkPresent());
  const absl::Status first_error = FailBarriers(report);
  const Deadline deadline = Deadline::After(vote_->MaxTimeToAnswer());
  while (true) {
    // A rank leaves only once there is a cause, so if it is a healthy rank that
    // has ended, this proposal comes too late to count.
    if (const absl::Status death = CheckAlive(); !death.ok()) {
      return vote_->Propose(death);
    }
    const bool is_late = deadline.Expired();
    TANDEM_ASSIGN_OR_RETURN(const std::vector<int> absent,
                            vote_->ReadAbsentRanks());
    if (absent.empty()) {
      // A rank that knows the real cause may be about to propose it.
      TANDEM_ASSIGN_OR_RETURN(const bool is_known,
                              vote_->AwaitCause(vote_->MaxTimeToAnswer() / 3));
      return is_known ? absl::OkStatus() : vote_->Propose(first_error);
    }
    if (is_late) {
      const std::string who =
          absent.size() == 1 ? DescribeRank(absent[0]) : DescribeRanks(absent);
      // An error that blames nobody, such as a missing library, need not be a
      // symptom, and the absent ranks may only be slow. So it is kept.
      if (absl::IsUnavailable(first_error) &&
          RanksAtFault(first_error).empty()) {
        return vote_->Propose(Blame(Unavailable("%s; and %s did not answer",
                                                first_error.message(), who),
                                    absent));
      }
      // A healthy peer that has timed out also hangs up, which is no death.
      const bool has_hung_up = absl::IsUnavailable(first_error) &&
                               RanksAtFault(first_error) == absent;
      const absl::Status cause =
          has_hung_up ? Unavailable("%s died, or is stopped or cut off", who)
                      : DeadlineExceeded(
                            "rank %d gave up waiting: %s is stopped or cut off",
                            rank(), who);
      return vote_->Propose(Blame(cause, absent));
    }
    TANDEM_ASSIGN_OR_RETURN(const bool is_decided,
                            vote_->AwaitCause(vote_->MaxTimeToAnswer() / 20));
    if (is_decided) return absl::OkStatus();
  }
}

absl::Status Rendezvous::FailBarriers(const absl::Status& report) {
  absl::Status first_error;
  // Fail the next barrier too, since this rank may have failed just as the
  // current one succeeded for the others.
  for (const int barrier : {barriers_passed_, barriers_passed_ + 1}) {
    const auto result = attempt_->FailBarrier(barrier, report);
    if (result.ok()) first_error.Update(DecodeStatus(*result));
  }
  first_error.Update(report);
  return first_error;
}

absl::Status Rendezvous::BlameStoreHost(const absl::Status& error) {
  if (!MayBeASymptom(error) || store_rank_.value_or(rank()) == rank()) {
    return error;
  }
  const absl::Span<const Member> known = KnownOrExpectedMembers();
  const std::string host = known.empty() ? DescribeRanks({*store_rank_})
                                         : known[*store_rank_].Describe();
  return Blame(
      Annotate(error, absl::StrFormat("%s hosts the store, and %s", host,
                                      absl::IsUnavailable(error)
                                          ? "died or has closed it"
                                          : "is stopped or cut off")),
      {*store_rank_});
}

absl::Status Rendezvous::CheckAlive() {
  const auto died = [&](int rank) {
    if (const std::optional<Member> member = FindMember(rank)) {
      return member->Died();
    }
    return Blame(
        Unavailable(
            "rank %d (pid unknown) died, or exited without closing the group",
            rank),
        {rank});
  };
  // The parent group comes first, because only it can tell a rank that died
  // from one that gave up because of that, and has exited.
  for (int peer = 0; has_left_ && peer < size(); ++peer) {
    if (peer != rank() && has_left_(peer)) return died(peer);
  }
  const std::optional<int> ended =
      liveness_ ? liveness_->FindEndedRank() : std::nullopt;
  if (ended && *ended < size()) return died(*ended);
  // Until there is an attempt, a rank that gives up on rank 0 cannot say so.
  const absl::Span<const Member> known = KnownOrExpectedMembers();
  for (const Member& member : attempt_ ? known : known.subspan(0, 1)) {
    if (self_.SeesDead(member)) return member.Died();
  }
  return absl::OkStatus();
}

absl::Span<const Member> Rendezvous::KnownOrExpectedMembers() {
  return expected_.empty() ? known_members() : absl::MakeConstSpan(expected_);
}

std::optional<Member> Rendezvous::FindMember(int rank) {
  const absl::Span<const Member> known = KnownOrExpectedMembers();
  if (!known.empty()) return known[rank];
  if (!attempt_) return std::nullopt;
  return Claim::Parse(attempt_->ReadClaim(rank).value_or("")).member;
}

std::string Rendezvous::DescribeRank(int rank) {
  const std::optional<Member> member = FindMember(rank);
  return member ? member->Describe() : DescribeRanks({rank});
}

}  // namespace tandem::c10d
