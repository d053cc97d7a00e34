// ProcessGroup::Regroup: how the survivors of a failure agree on a new group.
//
// They make numbered attempts, under keys that belong to the failed group. In
// each, a rank says that it is present, and waits for the others that may still
// come. One CompareSet then fixes the members, and a second, after they have
// tried to form the group, whether they did. If not, the next attempt is among
// those members. Every rank follows the same two decisions, so at most one
// group goes on. The keys are never deleted: a rank that was stopped may ask at
// any time.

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

constexpr std::string_view kFormed = "formed";
constexpr std::string_view kFailed = "failed";

// A rank that missed a deadline, or could not be reached, may only be slow.
constexpr absl::Duration kPatienceWithStragglers = absl::Seconds(1);

// One rank's part in the first decision of an attempt.
class RollCall {
 public:
  // `cause` is why the last group or attempt failed, with its ranks as in
  // the group.
  RollCall(Store& store, int size, int rank, const absl::Status& cause,
           absl::FunctionRef<bool(int)> has_left)
      : store_(store), size_(size), rank_(rank), has_left_(has_left) {
    if (absl::IsUnavailable(cause) || absl::IsDeadlineExceeded(cause)) {
      stragglers_ = RanksAtFault(cause);
    }
  }

  // Returns the members that were fixed, ascending.
  absl::StatusOr<std::vector<int>> Hold(absl::Span<const int> candidates,
                                        const RegroupOptions& options) {
    TANDEM_RETURN_IF_ERROR(
        store_.Append("present", absl::StrFormat("%d ", rank_)));
    const Stopwatch waited;
    for (absl::Duration pause; true;
         pause = std::clamp(waited.Elapsed() / 8, absl::Milliseconds(1),
                            absl::Milliseconds(100))) {
      const absl::StatusOr<std::string> fixed = store_.Get("members", pause);
      if (!absl::IsDeadlineExceeded(fixed.status())) return Parse(fixed);

      TANDEM_ASSIGN_OR_RETURN(std::vector<int> present,
                              Parse(store_.Get("present", options.patience)));
      const auto may_still_come = [&](int rank) {
        return !std::ranges::binary_search(present, rank) &&
               waited.Elapsed() < PatienceWith(rank, options);
      };
      std::vector<int> remaining(candidates.begin(), candidates.end());
      std::erase_if(remaining, has_left_);
      const bool may_be_enough = std::ssize(remaining) >= options.min_size;
      if (may_be_enough && std::ranges::any_of(remaining, may_still_come)) {
        continue;
      }
      std::erase_if(present, has_left_);
      if (std::ssize(present) >= options.min_size) {
        return Parse(
            store_.CompareSet("members", "", absl::StrJoin(present, " ")));
      }
      // Ranks also leave once they have a new group.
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
  absl::Duration PatienceWith(int rank, const RegroupOptions& options) const {
    return std::ranges::binary_search(stragglers_, rank)
               ? std::min(kPatienceWithStragglers, options.patience)
               : options.patience;
  }

  absl::StatusOr<std::vector<int>> Parse(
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
  std::vector<int> stragglers_;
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
                          rendezvous_->KeysFor("regroup"));
  absl::Status cause = scheduler_->EnsureFailed(
      Blame(Cancelled("%s began to regroup", rendezvous_->self().Describe()),
            {rank_}));
  TANDEM_RETURN_IF_ERROR(Annotate(rendezvous_->CheckStore(options.patience),
                                  "it needs a live store"));
  TANDEM_ASSIGN_OR_RETURN(const absl::Span<const Member> members,
                          rendezvous_->members());
  if (regrouping_.test_and_set()) {
    return FailedPrecondition("it was called on this group before");
  }
  // The new group keeps a copy, but calls it only while it forms.
  const auto has_left = [this, members](int rank) {
    return rank != rank_ && (members[rank_].SeesDead(members[rank]) ||
                             scheduler_->backend().HasLeft(rank));
  };

  std::vector<int> ranks(size_);
  std::iota(ranks.begin(), ranks.end(), 0);
  // An attempt may fail with no rank lost, as when descriptors have run out.
  constexpr int kMaxAttemptsWithNoLoss = 3;
  for (int attempt = 0, with_no_loss = 0; with_no_loss < kMaxAttemptsWithNoLoss;
       ++attempt) {
    PrefixStore keys(std::to_string(attempt), store);
    const size_t candidates = ranks.size();
    TANDEM_ASSIGN_OR_RETURN(
        ranks,
        RollCall(keys, size_, rank_, cause, has_left).Hold(ranks, options));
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
    TANDEM_RETURN_IF_ERROR(outcome.status());
    std::vector<int> blamed;
    for (const int index : RanksAtFault(group.status())) {
      if (index < std::ssize(ranks)) blamed.push_back(ranks[index]);
    }
    cause =
        Blame(group.ok() ? Unavailable("a rank could not form the group")
                         : Annotate(group.status(),
                                    absl::StrFormat("with %s numbered from 0",
                                                    DescribeRanks(ranks))),
              blamed);
  }
  return cause;
}

}  // namespace tandem::c10d
