// Implements ProcessGroup::Regroup, from c10d/process_group.h: how the
// survivors of a failure agree on a new group.
//
// The survivors make numbered attempts, each with three keys of its own in the
// failed group's part of the store. An attempt has these steps:
//
//   1. Each rank appends itself to "present", and waits for the candidates that
//      may still come. In the first attempt, all the old ranks are candidates.
//   2. A rank that has waited long enough proposes the ranks that are present,
//      with a CompareSet on "members". The first proposal stands, and a rank
//      that is not in it returns Aborted. Steps 1 and 2 are the MembershipVote.
//   3. The members try to form a group, as a subgroup of the failed one.
//   4. Each proposes whether that worked, with a CompareSet on "outcome". If
//      "formed" comes first, Regroup is done. If "failed" does, any rank that
//      has the new group aborts it, and the members are the next attempt's
//      candidates.
//
// Each decision is made once, in the store, and every rank follows it. So
// at most one new group survives, however slow any rank is. The keys are never
// deleted, because a rank that was stopped may resume and read them at any
// time.

#include <algorithm>
#include <numeric>
#include <set>
#include <string>
#include <utility>
#include <vector>

#include "absl/functional/function_ref.h"
#include "absl/strings/numbers.h"
#include "absl/strings/str_join.h"
#include "absl/strings/str_split.h"
#include "tandem/c10d/group/group_state.h"
#include "tandem/c10d/store/prefix_store.h"
#include "tandem/core/status.h"

namespace tandem::c10d {
namespace {

// The values of an attempt's "outcome" key.
constexpr std::string_view kFormed = "formed";
constexpr std::string_view kFailed = "failed";

// How long to wait for a straggler: a rank that the failure blames for missing
// a deadline or being unreachable. It is probably lost, but may only be slow.
constexpr absl::Duration kStragglerTimeout = absl::Seconds(1);

// One rank's part in deciding the members of one attempt.
class MembershipVote {
 public:
  // `store` holds the attempt's keys. `cause` is why the old group or the
  // previous attempt failed, and `has_left` tells whether a rank is known to
  // have died or closed. All ranks here are numbered as in the old group, which
  // had `size` of them.
  MembershipVote(Store& store, int size, int rank, const absl::Status& cause,
                 absl::FunctionRef<bool(int)> has_left)
      : store_(store), size_(size), rank_(rank), has_left_(has_left) {
    if (absl::IsUnavailable(cause) || absl::IsDeadlineExceeded(cause)) {
      stragglers_ = RanksAtFault(cause);
    }
  }

  // Marks this rank as present, and blocks until the members are decided.
  // Returns them in ascending order; they might not include this rank. Fails if
  // fewer than `options.min_size` ranks can go on.
  absl::StatusOr<std::vector<int>> Run(absl::Span<const int> candidates,
                                       const RegroupOptions& options) {
    TANDEM_RETURN_IF_ERROR(
        store_.Append("present", absl::StrFormat("%d ", rank_)));
    const Stopwatch waited;
    for (absl::Duration pause; true;
         pause = std::clamp(waited.Elapsed() / 8, absl::Milliseconds(1),
                            absl::Milliseconds(100))) {
      // Waiting for another rank's decision doubles as the pause between polls.
      const absl::StatusOr<std::string> decided = store_.Get("members", pause);
      if (!absl::IsDeadlineExceeded(decided.status())) {
        return ParseRanks(decided);
      }

      TANDEM_ASSIGN_OR_RETURN(
          std::vector<int> present,
          ParseRanks(store_.Get("present", options.patience)));
      const auto may_still_come = [&](int rank) {
        return !std::ranges::binary_search(present, rank) &&
               waited.Elapsed() < TimeoutFor(rank, options);
      };
      std::vector<int> remaining(candidates.begin(), candidates.end());
      std::erase_if(remaining, has_left_);
      const bool may_be_enough = std::ssize(remaining) >= options.min_size;
      if (may_be_enough && std::ranges::any_of(remaining, may_still_come)) {
        continue;
      }
      std::erase_if(present, has_left_);
      if (std::ssize(present) >= options.min_size) {
        return ParseRanks(
            store_.CompareSet("members", "", absl::StrJoin(present, " ")));
      }
      // Before giving up, check for a decision once more: ranks also leave the
      // old group because they have formed a new one.
      if ((!may_be_enough || waited.Elapsed() >= options.patience) &&
          !store_.Check({"members"}).value_or(false)) {
        return FailedPrecondition(
            "only %s can go on, and at least %d must",
            DescribeRanks(may_be_enough ? present : remaining),
            options.min_size);
      }
    }
  }

 private:
  // Returns how long to wait for `rank` to become present.
  absl::Duration TimeoutFor(int rank, const RegroupOptions& options) const {
    return std::ranges::binary_search(stragglers_, rank)
               ? std::min(kStragglerTimeout, options.patience)
               : options.patience;
  }

  // Parses a store's reply that lists ranks separated by spaces, and returns
  // them in ascending order. An error in `list` is passed on.
  absl::StatusOr<std::vector<int>> ParseRanks(
      const absl::StatusOr<std::string>& list) const {
    TANDEM_RETURN_IF_ERROR(list.status());
    std::set<int> ranks;
    for (const auto word : absl::StrSplit(*list, ' ', absl::SkipEmpty())) {
      int rank = 0;
      if (!absl::SimpleAtoi(word, &rank) || rank < 0 || rank >= size_) {
        return DataLoss("the store holds a damaged list of ranks");
      }
      ranks.insert(rank);
    }
    return std::vector(ranks.begin(), ranks.end());
  }

  Store& store_;
  const int size_;
  const int rank_;
  const absl::FunctionRef<bool(int)> has_left_;
  std::vector<int> stragglers_;  // Ascending.
};

}  // namespace

absl::StatusOr<ProcessGroup> ProcessGroup::State::Regroup(
    const RegroupOptions& options) {
  if (options.patience <= absl::ZeroDuration() || options.min_size < 1) {
    return InvalidArgument(
        "patience and min_size must be positive, not %s and %d",
        absl::FormatDuration(options.patience), options.min_size);
  }
  TANDEM_ASSIGN_OR_RETURN(const std::shared_ptr<Store> store,
                          rendezvous_->PrefixStoreFor("regroup"));
  absl::Status cause = scheduler_->EnsureFailed(
      Blame(Cancelled("%s began to regroup", rendezvous_->self().Describe()),
            {rank_}));
  TANDEM_RETURN_IF_ERROR(Annotate(
      rendezvous_->BlameStoreHost(rendezvous_->CheckStore(options.patience)),
      "it needs a live store"));
  TANDEM_ASSIGN_OR_RETURN(const absl::Span<const Member> members,
                          rendezvous_->members());
  if (regrouping_.test_and_set()) {
    return FailedPrecondition("it was called on this group before");
  }
  // The new group keeps a copy of this function, which may outlive `this`. That
  // is safe because the group calls it only while it forms.
  const auto has_left = [this, members](int rank) {
    return rank != rank_ && (members[rank_].SeesDead(members[rank]) ||
                             scheduler_->backend().HasLeft(rank));
  };

  std::vector<int> ranks(size_);
  std::iota(ranks.begin(), ranks.end(), 0);
  // An attempt may fail although no rank was lost, as when file descriptors
  // have run out. Such attempts would repeat for ever, so their number in a row
  // is limited.
  constexpr int kMaxAttemptsWithNoLoss = 3;
  for (int attempt = 0, with_no_loss = 0; with_no_loss < kMaxAttemptsWithNoLoss;
       ++attempt) {
    PrefixStore keys(std::to_string(attempt), store);
    const size_t candidates = ranks.size();
    absl::StatusOr<std::vector<int>> voted =
        MembershipVote(keys, size_, rank_, cause, has_left).Run(ranks, options);
    TANDEM_RETURN_IF_ERROR(rendezvous_->BlameStoreHost(voted.status()));
    ranks = *std::move(voted);
    if (!std::ranges::binary_search(ranks, rank_)) {
      return absl::AbortedError(
          absl::StrFormat("rank %d was left out: %s went on without it", rank_,
                          DescribeRanks(ranks)));
    }
    with_no_loss = ranks.size() == candidates ? with_no_loss + 1 : 0;

    absl::StatusOr<ProcessGroup> group = FormSubgroup(
        ranks,
        {.publish = options.publish,
         .name = absl::StrFormat("/regroup/%d", attempt)},
        options.patience, [has_left, ranks](int index) {
          return index < std::ssize(ranks) && has_left(ranks[index]);
        });
    const absl::StatusOr<std::string> outcome =
        keys.CompareSet("outcome", "", group.ok() ? kFormed : kFailed);
    if (outcome.value_or("") == kFormed) return group;
    if (group.ok()) {
      group->Abort("the ranks did not all learn that it had formed");
    }
    TANDEM_RETURN_IF_ERROR(rendezvous_->BlameStoreHost(outcome.status()));
    // The attempt failed. The next vote needs the old numbers of the ranks that
    // its error blames.
    cause = group.ok() ? Unavailable("a rank could not form the group")
                       : Annotate(BlameParentRanks(group.status(), ranks),
                                  absl::StrFormat("with %s numbered from 0",
                                                  DescribeRanks(ranks)));
  }
  return cause;
}

}  // namespace tandem::c10d
