#include "tandem/c10d/rendezvous/attempt.h"

#include <algorithm>
#include <utility>
#include <vector>

#include "absl/strings/escaping.h"
#include "absl/strings/numbers.h"
#include "absl/strings/str_split.h"
#include "tandem/c10d/fault.h"
#include "tandem/core/status.h"

// A gate's log has a line "<rank> <escaped value>" for each arrival. Its values
// are a copy of the log from when it opened, which latecomers cannot spoil.

namespace tandem::c10d {
namespace {

absl::Status Damaged() {
  return DataLoss("the store holds a damaged rendezvous record");
}

absl::StatusOr<Contributions> ParseLog(const std::string& log) {
  Contributions contributions;
  for (const auto line : absl::StrSplit(log, '\n', absl::SkipEmpty())) {
    const std::pair<std::string, std::string> fields =
        absl::StrSplit(line, absl::MaxSplits(' ', 1));
    int rank = 0;
    if (!absl::SimpleAtoi(fields.first, &rank) ||
        !absl::CUnescape(fields.second, &contributions[rank])) {
      return Damaged();
    }
  }
  return contributions;
}

}  // namespace

absl::StatusOr<std::string> RendezvousAttempt::Claim(std::string_view ticket) {
  return store_->CompareSet(ClaimKey(), "", ticket);
}

absl::Status RendezvousAttempt::Arrive(int gate, std::string_view value) {
  const std::string line = absl::StrFormat("%d %s\n", placement_.rank,
                                           absl::CEscape(std::string(value)));
  TANDEM_RETURN_IF_ERROR(store_->Append(GateKey(gate, "log"), line));
  TANDEM_ASSIGN_OR_RETURN(const int64_t arrivals,
                          store_->Add(GateKey(gate, "count"), 1));
  if (arrivals != placement_.size) return absl::OkStatus();
  TANDEM_ASSIGN_OR_RETURN(const std::string log,
                          store_->Get(GateKey(gate, "log")));
  TANDEM_RETURN_IF_ERROR(
      store_->CompareSet(GateKey(gate, "values"), "", log).status());
  return store_
      ->CompareSet(GateKey(gate, "verdict"), "", EncodeStatus(absl::OkStatus()))
      .status();
}

absl::StatusOr<std::string> RendezvousAttempt::Await(
    int gate, Deadline deadline, absl::FunctionRef<absl::Status()> check) {
  // Longer in a large group, so that the store's load does not grow with it.
  const absl::Duration interval = absl::Milliseconds(
      placement_.rank == 0 ? 500 : std::max(500, placement_.size));
  do {
    absl::StatusOr<std::string> verdict = store_->Get(
        GateKey(gate, "verdict"), std::min(deadline.Remaining(), interval));
    if (!absl::IsDeadlineExceeded(verdict.status())) return verdict;
    if (const absl::Status error = check(); !error.ok()) {
      return Shut(gate, error);
    }
  } while (!deadline.Expired());

  TANDEM_ASSIGN_OR_RETURN(const Contributions arrived, ReadArrivals(gate));
  std::vector<int> missing;
  for (int rank = 0; rank < placement_.size; ++rank) {
    if (!arrived.contains(rank)) missing.push_back(rank);
  }
  return Shut(
      gate,
      Blame(DeadlineExceeded(
                "rank %d gave up waiting: %s did not %s", placement_.rank,
                missing.empty() ? "the last rank" : DescribeRanks(missing),
                gate == 0 ? "arrive" : "finish starting"),
            missing));
}

absl::StatusOr<std::string> RendezvousAttempt::Shut(int gate,
                                                    const absl::Status& error) {
  return store_->CompareSet(GateKey(gate, "verdict"), "", EncodeStatus(error));
}

absl::StatusOr<int64_t> RendezvousAttempt::CountArrivals(int gate) {
  return store_->Add(GateKey(gate, "count"), 0);
}

absl::StatusOr<Contributions> RendezvousAttempt::ReadArrivals(int gate) {
  TANDEM_ASSIGN_OR_RETURN(
      const std::string log,
      store_->Get(GateKey(gate, "log"), absl::ZeroDuration()));
  return ParseLog(log);
}

absl::StatusOr<std::vector<std::string>> RendezvousAttempt::ReadValues(
    int gate) {
  TANDEM_ASSIGN_OR_RETURN(const std::string log,
                          store_->Get(GateKey(gate, "values")));
  TANDEM_ASSIGN_OR_RETURN(Contributions contributions, ParseLog(log));
  std::vector<std::string> values(placement_.size);
  for (int rank = 0; rank < placement_.size; ++rank) {
    values[rank] = std::move(contributions[rank]);
  }
  return values;
}

void RendezvousAttempt::DeleteClaim() {
  store_->Delete(ClaimKey()).IgnoreError();
}

void RendezvousAttempt::DeleteGates(int gates) {
  for (int gate = 0; gate < gates; ++gate) {
    for (const char* part : {"log", "count", "values", "verdict"}) {
      store_->Delete(GateKey(gate, part)).IgnoreError();
    }
  }
}

std::string RendezvousAttempt::GateKey(int gate, std::string_view part) const {
  return Key(absl::StrFormat("gate/%d/%s", gate, part));
}

}  // namespace tandem::c10d
