#include "tandem/c10d/job/membership.h"

#include <algorithm>
#include <optional>
#include <set>
#include <utility>
#include <vector>

#include "absl/strings/numbers.h"
#include "absl/strings/str_split.h"
#include "tandem/c10d/fault.h"
#include "tandem/core/status.h"

namespace tandem::c10d {
namespace {

// How long a vote waits for a process that is probably lost, but may only be
// slow: a member that the failure blames, or an invited process.
constexpr absl::Duration kStragglerTimeout = absl::Seconds(1);

// A group may fail to form although no process was lost, as when descriptors
// have run out. That would repeat for ever, so a process gives up after this
// many such failures in a row.
constexpr int kMaxFailuresWithNoLoss = 3;

// Sleeps between two polls of the store, for longer the longer the wait is.
void PauseAfter(Participant& self, absl::Duration waited) {
  self.Sleep(
      std::clamp(waited / 8, absl::Milliseconds(1), absl::Milliseconds(100)));
}

// Returns the ranks that `error` blames for being dead, silent or unreachable.
std::vector<int> Stragglers(const absl::Status& error) {
  return absl::IsUnavailable(error) || absl::IsDeadlineExceeded(error)
             ? RanksAtFault(error)
             : std::vector<int>();
}

// Replaces the record `expected` with `desired`, unless another process has
// replaced it first. Returns the record that stands.
absl::StatusOr<JobRecord> SwapRecord(Store& store, const JobKeys& keys,
                                     const JobRecord& expected,
                                     const JobRecord& desired) {
  const std::string expected_text = expected.Serialize();
  TANDEM_ASSIGN_OR_RETURN(
      const std::string text,
      store.CompareSet(keys.Record(), expected_text, desired.Serialize()));
  // CompareSet returns the expected value if the key is missing.
  if (text == expected_text) return Unavailable("the store has lost the job");
  return JobRecord::Parse(text);
}

// Returns `record` as it is once its group has formed.
JobRecord AsFormed(JobRecord record) {
  record.has_formed = true;
  return record;
}

// Forms the group at `position`, and marks its record as formed.
absl::Status FormAndMark(Participant& self, const JobPosition& position) {
  TANDEM_RETURN_IF_ERROR(self.FormGroup(position));
  TANDEM_ASSIGN_OR_RETURN(
      const JobRecord latest,
      SwapRecord(self.store(), position.keys, position.record,
                 AsFormed(position.record)));
  if (latest.epoch == position.record.epoch) return absl::OkStatus();
  return Unavailable("the other ranks have given up on the new group");
}

// One member's way from the group that it has to the next one that forms. All
// ranks here are numbered as in the group that it has.
class EpochChanger {
 public:
  EpochChanger(Participant& self, const JobPosition& from, EpochChange change)
      : self_(self),
        store_(self.store()),
        from_(from),
        id_(from.record.members[from.rank]),
        change_(std::move(change)),
        record_(AsFormed(from.record)) {}

  absl::Status Run() {
    if (record_.epoch == 0) {
      TANDEM_RETURN_IF_ERROR(
          store_.CompareSet(from_.keys.Record(), "", record_.Serialize())
              .status());
    }
    for (int with_no_loss = 0; with_no_loss < kMaxFailuresWithNoLoss;) {
      const size_t candidates = Members().size();
      // Ranks that all reach the store may still be cut off from each other.
      // The last try therefore goes without those that are blamed for it.
      const int64_t epoch = record_.epoch;
      TANDEM_ASSIGN_OR_RETURN(record_,
                              Vote(/*excludes_stragglers=*/with_no_loss ==
                                   kMaxFailuresWithNoLoss - 1));
      if (record_.epoch == epoch) {
        return Annotate(change_.cause,
                        "the new group has formed, but not on this rank");
      }
      const std::optional<int> rank = record_.RankOf(id_);
      if (!rank) return LeftOut();
      with_no_loss = Members().size() == candidates ? with_no_loss + 1 : 0;

      const absl::Status formed =
          FormAndMark(self_, {from_.keys, record_, *rank});
      if (*rank == 0) CleanUp(formed.ok());
      if (formed.ok()) return formed;
      change_.cause = InOwnNumbers(formed);
      change_.max_size = 0;  // A joiner may be the cause.
    }
    return change_.cause;
  }

 private:
  bool is_growing() const { return change_.max_size > 0; }

  // Returns the ranks that are in `record_`, in ascending order.
  std::vector<int> Members() const {
    std::vector<int> ranks = record_.RanksIn(from_.record);
    std::erase(ranks, -1);
    return ranks;
  }

  // Lists this member as present, and blocks until the job has another record
  // than `record_`. Returns that record, which might not include this member.
  absl::StatusOr<JobRecord> Vote(bool excludes_stragglers) {
    TANDEM_ASSIGN_OR_RETURN(const std::set<std::string> invited, Invite());
    const std::vector<int> stragglers = Stragglers(change_.cause);
    const auto is_straggler = [&](int rank) {
      return std::ranges::binary_search(stragglers, rank);
    };
    std::vector<int> candidates = Members();
    if (excludes_stragglers && stragglers.size() < candidates.size()) {
      std::erase_if(candidates, is_straggler);
    }

    const absl::Duration start = self_.Now();
    for (; true; PauseAfter(self_, self_.Now() - start)) {
      // Members also leave the old group because they have formed a new one. So
      // see who has left first, and only then whether the vote is over.
      std::erase_if(candidates, [&](int rank) { return self_.HasLeft(rank); });
      const absl::Duration waited = self_.Now() - start;
      TANDEM_ASSIGN_OR_RETURN(JobRecord latest, ReadRecord());
      if (latest != record_) return latest;
      TANDEM_ASSIGN_OR_RETURN(
          const std::set<std::string> present,
          EnsureListed(store_, from_.keys.Present(record_.epoch + 1), id_));

      const bool timed_out = waited >= change_.timeout;
      const bool stragglers_timed_out =
          timed_out || waited >= kStragglerTimeout;
      std::vector<int> ranks;
      bool may_come = false;
      for (const int rank : candidates) {
        if (present.contains(from_.record.members[rank])) {
          ranks.push_back(rank);
        } else {
          may_come |= !(is_straggler(rank) ? stragglers_timed_out : timed_out);
        }
      }
      if (std::ssize(candidates) < change_.min_size) return TooFew(candidates);
      if (std::ssize(ranks) < change_.min_size) {
        if (timed_out) return TooFew(ranks);
        continue;
      }

      JobRecord next = {record_.epoch + 1, record_.initial_size};
      for (const int rank : ranks) {
        next.members.push_back(from_.record.members[rank]);
      }
      bool joiner_is_absent = false;
      for (const std::string& id : invited) {
        if (!present.contains(id)) {
          joiner_is_absent = true;
        } else if (next.size() < change_.max_size) {
          next.members.push_back(id);
        }
      }
      may_come |= joiner_is_absent && next.size() < change_.max_size &&
                  !stragglers_timed_out;
      if (!may_come) return SwapRecord(store_, from_.keys, record_, next);
    }
  }

  // Returns the ids of the processes that may join in the next epoch. Rank 0
  // also tells them so.
  absl::StatusOr<std::set<std::string>> Invite() {
    if (!is_growing()) return std::set<std::string>();
    TANDEM_ASSIGN_OR_RETURN(std::set<std::string> waiting,
                            ReadIds(store_, from_.keys.Waiting()));
    // A process is still listed if the rank that admitted it died just then.
    for (const std::string& id : from_.record.members) waiting.erase(id);
    if (from_.rank == 0) {
      TANDEM_RETURN_IF_ERROR(store_.Set(
          from_.keys.Invitation(),
          absl::StrFormat("%s %d", from_.keys.job_id, record_.epoch + 1)));
    }
    return waiting;
  }

  absl::StatusOr<JobRecord> ReadRecord() {
    TANDEM_ASSIGN_OR_RETURN(const std::string text,
                            store_.Get(from_.keys.Record(), change_.timeout));
    return JobRecord::Parse(text);
  }

  // Deletes the keys that are no longer needed after a try to form a group.
  // Processes that still wait list themselves again, and dead ones do not.
  void CleanUp(bool has_formed) {
    if (is_growing()) {
      store_.Delete(from_.keys.Invitation()).IgnoreError();
      store_.Delete(from_.keys.Waiting()).IgnoreError();
    }
    if (has_formed) DeleteEndedEpochs(store_, from_.keys, record_.epoch);
  }

  // Returns `error`, which is from forming the group of `record_`, with the
  // members that it blames renumbered.
  absl::Status InOwnNumbers(const absl::Status& error) const {
    const std::vector<int> own_ranks = record_.RanksIn(from_.record);
    std::vector<int> blamed;
    for (const int rank : RanksAtFault(error)) {
      if (rank < record_.size() && own_ranks[rank] >= 0) {
        blamed.push_back(own_ranks[rank]);
      }
    }
    return Annotate(
        Blame(error, std::move(blamed)),
        absl::StrFormat("with %s numbered from 0", DescribeRanks(Members())));
  }

  absl::Status TooFew(const std::vector<int>& ranks) const {
    return FailedPrecondition("only %s can go on, and at least %d must",
                              DescribeRanks(ranks), change_.min_size);
  }

  absl::Status LeftOut() const {
    const std::vector<int> others = Members();
    return absl::AbortedError(absl::StrFormat(
        "rank %d was left out: %s went on without it", from_.rank,
        others.empty() ? "the job" : DescribeRanks(others)));
  }

  Participant& self_;
  Store& store_;
  const JobPosition& from_;
  const std::string id_;
  EpochChange change_;
  JobRecord record_;  // The latest that this member has seen.
};

// An offer to the waiting processes of a place in one epoch of one job.
struct Invitation {
  bool operator==(const Invitation&) const = default;

  std::string job_id;
  int64_t epoch = 0;
};

// Returns the invitation in the store, if there is one and the store answers.
absl::StatusOr<std::optional<Invitation>> ReadInvitation(Store& store,
                                                         const JobKeys& keys) {
  const auto text = store.Get(keys.Invitation(), absl::ZeroDuration());
  if (absl::IsDeadlineExceeded(text.status())) return std::nullopt;
  TANDEM_RETURN_IF_ERROR(text.status());
  const std::pair<std::string, std::string> words = absl::StrSplit(*text, ' ');
  Invitation invitation = {.job_id = words.first};
  if (!absl::SimpleAtoi(words.second, &invitation.epoch)) {
    return DataLoss("the store holds a damaged invitation");
  }
  return invitation;
}

// Waits as the process `id` until the clock reaches `deadline`. Returns its
// place in the first record that lists it, or nullopt if none has by then.
// `answered` is the last invitation that the process has answered.
absl::StatusOr<std::optional<JobPosition>> AwaitAdmission(
    Participant& self, const std::string& name, const std::string& id,
    absl::Duration deadline, std::optional<Invitation>& answered) {
  Store& store = self.store();
  JobKeys keys = {.name = name};
  bool awaits_record = false;
  for (absl::Duration since = self.Now(); self.Now() < deadline;
       PauseAfter(self, self.Now() - since)) {
    if (awaits_record) {
      TANDEM_ASSIGN_OR_RETURN(const std::string text,
                              store.Get(keys.Record(), deadline - self.Now()));
      TANDEM_ASSIGN_OR_RETURN(JobRecord record, JobRecord::Parse(text));
      if (const std::optional<int> rank = record.RankOf(id)) {
        return JobPosition{keys, std::move(record), *rank};
      }
      awaits_record = record.epoch < answered->epoch;
    }
    TANDEM_RETURN_IF_ERROR(EnsureListed(store, keys.Waiting(), id).status());
    TANDEM_ASSIGN_OR_RETURN(const std::optional<Invitation> invitation,
                            ReadInvitation(store, keys));
    if (!invitation || invitation == answered) continue;
    answered = invitation;
    keys.job_id = invitation->job_id;
    TANDEM_RETURN_IF_ERROR(
        store.Append(keys.Present(invitation->epoch), id + " "));
    awaits_record = true;
    since = self.Now();
  }
  return std::nullopt;
}

}  // namespace

absl::Status ChangeEpoch(Participant& self, const JobPosition& from,
                         const EpochChange& change) {
  return EpochChanger(self, from, change).Run();
}

absl::Status JoinJob(Participant& self, const std::string& name,
                     const std::string& id, absl::Duration timeout) {
  const absl::Duration deadline = self.Now() + timeout;
  std::optional<Invitation> answered;
  absl::Status formed;
  for (int failures = 0; failures < kMaxFailuresWithNoLoss; ++failures) {
    // Each try has an id of its own, or it would find the record of the last.
    TANDEM_ASSIGN_OR_RETURN(
        const std::optional<JobPosition> position,
        AwaitAdmission(self, name, absl::StrFormat("%s.%d", id, failures),
                       deadline, answered));
    if (!position) {
      // Spare the job a needless vote. Other processes list themselves again.
      self.store().Delete(JobKeys{.name = name}.Waiting()).IgnoreError();
      return DeadlineExceeded(
          "no job called \"%s\" admitted this process within %s; its members "
          "must be running, and call Grow",
          name, absl::FormatDuration(timeout));
    }
    formed = FormAndMark(self, *position);
    if (formed.ok()) return formed;
  }
  return Annotate(formed,
                  absl::StrFormat("the job admitted this process %d times, but "
                                  "no group formed with it",
                                  kMaxFailuresWithNoLoss));
}

}  // namespace tandem::c10d
