#include "tandem/c10d/rendezvous/failure_vote.h"

#include <algorithm>
#include <set>
#include <utility>

#include "absl/strings/numbers.h"
#include "absl/strings/str_split.h"
#include "absl/time/clock.h"
#include "tandem/c10d/fault.h"
#include "tandem/core/status.h"
#include "tandem/core/threading/thread.h"

// The keys of a vote, under its prefix:
//
//   present   "<rank> " for each rank that has learnt of the failure.
//   cause     "<Unix time in seconds> <restart count> <encoded Status>".

namespace tandem::c10d {
namespace {

// How long before a rank's arrival a cause still counts as recent.
constexpr absl::Duration kRecentCauseAge = absl::Seconds(5);

// Returns how often torchrun has restarted the job, or 0 under other launchers.
std::string RestartCount() {
  int count = 0;
  return absl::SimpleAtoi(ReadVariable("TORCHELASTIC_RESTART_COUNT"), &count)
             ? std::to_string(count)
             : "0";
}

}  // namespace

FailureVote::FailureVote(std::shared_ptr<Store> store,
                         const std::string& prefix, Placement placement)
    : store_(std::move(store)),
      present_key_(prefix + "present"),
      cause_key_(prefix + "cause"),
      placement_(placement),
      arrival_time_(absl::Now()),
      restart_count_(RestartCount()) {}

FailureVote::~FailureVote() {
  stop_.Set();
  if (thread_.joinable()) thread_.join();
}

absl::Status FailureVote::StartAnswering() {
  auto answer = [this, stop = stop_.future()] {
    uint64_t earlier_events = 0;
    while (!stop.WaitFor(PollInterval())) {
      const uint64_t events = barrier_events_.load();
      const bool has_stayed_away = events % 2 == 0 && events == earlier_events;
      earlier_events = events;
      if (has_stayed_away && !Poll().ok()) return;
    }
  };
  TANDEM_ASSIGN_OR_RETURN(thread_,
                          StartThread("tandem-vote", std::move(answer)));
  return absl::OkStatus();
}

absl::Status FailureVote::Poll() {
  if (known_cause().ok() &&
      store_->Wait({present_key_}, absl::ZeroDuration()).ok() &&
      MarkPresent().ok()) {
    AwaitCause(absl::ZeroDuration()).IgnoreError();
  }
  return known_cause();
}

absl::Status FailureVote::known_cause() const {
  const MutexLock lock(mutex_);
  return cause_;
}

bool FailureVote::is_cause_recent() const {
  const MutexLock lock(mutex_);
  return is_cause_recent_;
}

// The thread polls once it has seen the rank away for a whole interval.
absl::Duration FailureVote::MaxTimeToAnswer() const {
  return 2 * PollInterval() + absl::Milliseconds(400);
}

absl::Status FailureVote::MarkPresent() {
  if (is_present_.exchange(true)) return absl::OkStatus();
  return store_->Append(present_key_, absl::StrFormat("%d ", placement_.rank));
}

absl::StatusOr<std::vector<int>> FailureVote::ReadAbsentRanks() {
  TANDEM_ASSIGN_OR_RETURN(const std::string list,
                          store_->Get(present_key_, MaxTimeToAnswer()));
  const std::set<std::string> present = absl::StrSplit(list, ' ');
  std::vector<int> absent;
  for (int rank = 0; rank < placement_.size; ++rank) {
    if (rank != placement_.rank && !present.contains(std::to_string(rank))) {
      absent.push_back(rank);
    }
  }
  return absent;
}

absl::Status FailureVote::Propose(const absl::Status& cause) {
  TANDEM_ASSIGN_OR_RETURN(
      const std::string record,
      store_->CompareSet(
          cause_key_, "",
          absl::StrFormat("%d %s %s", absl::ToUnixSeconds(absl::Now()),
                          restart_count_, EncodeStatus(cause))));
  Adopt(record);
  // Only now, or a peer could find all ranks present and propose a symptom.
  return MarkPresent();
}

absl::StatusOr<bool> FailureVote::AwaitCause(absl::Duration timeout) {
  const absl::StatusOr<std::string> record = store_->Get(cause_key_, timeout);
  if (absl::IsDeadlineExceeded(record.status())) return false;
  TANDEM_RETURN_IF_ERROR(record.status());
  Adopt(*record);
  return true;
}

absl::Duration FailureVote::PollInterval() const {
  return absl::Milliseconds(std::max(100, placement_.size));
}

void FailureVote::Adopt(const std::string& record) {
  const std::vector<std::string> fields =
      absl::StrSplit(record, absl::MaxSplits(' ', 2));
  int64_t seconds = 0;
  const bool is_whole =
      fields.size() == 3 && absl::SimpleAtoi(fields[0], &seconds);
  const MutexLock lock(mutex_);
  cause_ = is_whole ? DecodeStatus(fields[2]) : absl::OkStatus();
  if (cause_.ok()) cause_ = DataLoss("the store holds a damaged cause");
  is_cause_recent_ =
      is_whole && fields[1] == restart_count_ &&
      absl::FromUnixSeconds(seconds) >= arrival_time_ - kRecentCauseAge;
}

}  // namespace tandem::c10d
