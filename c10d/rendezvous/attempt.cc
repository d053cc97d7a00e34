#include "tandem/c10d/rendezvous/attempt.h"

#include <algorithm>
#include <utility>
#include <vector>

#include "absl/strings/escaping.h"
#include "absl/strings/numbers.h"
#include "absl/strings/str_split.h"
#include "tandem/c10d/fault.h"
#include "tandem/core/status.h"

// The keys of an attempt, under its prefix. Their spelling is part of the
// protocol between ranks.
//
//   rank/<r>          The first claim to rank r.
//   gate/<n>/log      A line "<rank> <escaped value>" for each arrival at
//                     barrier n.
//   gate/<n>/count    The number of arrivals.
//   gate/<n>/values   A copy of the log from when the last rank arrived, which
//                     a process that arrives later cannot spoil. The final
//                     barrier has none.
//   gate/<n>/verdict  The barrier's result, as an encoded Status.

namespace tandem::c10d {
namespace {

absl::Status DamagedRecord() {
  return DataLoss("the store holds a damaged rendezvous record");
}

// Parses a barrier's log. If a rank has several lines, the last one counts.
absl::StatusOr<ValuesByRank> ParseLog(const std::string& log) {
  ValuesByRank by_rank;
  for (const auto line : absl::StrSplit(log, '\n', absl::SkipEmpty())) {
    const std::pair<std::string, std::string> fields =
        absl::StrSplit(line, absl::MaxSplits(' ', 1));
    int rank = 0;
    if (!absl::SimpleAtoi(fields.first, &rank) ||
        !absl::CUnescape(fields.second, &by_rank[rank])) {
      return DamagedRecord();
    }
  }
  return by_rank;
}

}  // namespace

absl::Duration MaxWaitForKey(Placement placement) {
  return absl::Milliseconds(
      placement.rank == 0 ? 200 : std::max(200, placement.size));
}

absl::StatusOr<std::string> RendezvousAttempt::ClaimRank(
    std::string_view claim) {
  return store_->CompareSet(ClaimKey(placement_.rank), "", claim);
}

absl::Status RendezvousAttempt::Arrive(int barrier,
                                       std::optional<std::string_view> value) {
  const std::string line =
      absl::StrFormat("%d %s\n", placement_.rank,
                      absl::CEscape(std::string(value.value_or(""))));
  TANDEM_RETURN_IF_ERROR(store_->Append(BarrierKey(barrier, "log"), line));
  TANDEM_ASSIGN_OR_RETURN(const int64_t arrivals,
                          store_->Add(BarrierKey(barrier, "count"), 1));
  if (arrivals != placement_.size) return absl::OkStatus();
  if (value) {
    TANDEM_ASSIGN_OR_RETURN(const std::string log,
                            store_->Get(BarrierKey(barrier, "log")));
    TANDEM_RETURN_IF_ERROR(
        store_->CompareSet(BarrierKey(barrier, "values"), "", log).status());
  }
  return store_
      ->CompareSet(BarrierKey(barrier, "verdict"), "",
                   EncodeStatus(absl::OkStatus()))
      .status();
}

absl::StatusOr<std::string> RendezvousAttempt::Await(
    int barrier, Deadline deadline, absl::FunctionRef<absl::Status()> check) {
  const absl::Duration interval = MaxWaitForKey(placement_);
  do {
    absl::StatusOr<std::string> result =
        store_->Get(BarrierKey(barrier, "verdict"),
                    std::min(deadline.Remaining(), interval));
    if (!absl::IsDeadlineExceeded(result.status())) return result;
    if (const absl::Status error = check(); !error.ok()) {
      return FailBarrier(barrier, error);
    }
  } while (!deadline.Expired());

  TANDEM_ASSIGN_OR_RETURN(const ValuesByRank arrived, ReadArrivals(barrier));
  std::vector<int> missing;
  for (int rank = 0; rank < placement_.size; ++rank) {
    if (!arrived.contains(rank)) missing.push_back(rank);
  }
  return FailBarrier(
      barrier,
      Blame(DeadlineExceeded(
                "rank %d gave up waiting: %s did not %s", placement_.rank,
                missing.empty() ? "the last rank" : DescribeRanks(missing),
                barrier == 0 ? "arrive" : "finish starting"),
            missing));
}

absl::StatusOr<std::string> RendezvousAttempt::FailBarrier(
    int barrier, const absl::Status& error) {
  return store_->CompareSet(BarrierKey(barrier, "verdict"), "",
                            EncodeStatus(error));
}

absl::StatusOr<int64_t> RendezvousAttempt::CountArrivals(int barrier) {
  return store_->Add(BarrierKey(barrier, "count"), 0);
}

absl::StatusOr<ValuesByRank> RendezvousAttempt::ReadArrivals(int barrier) {
  TANDEM_ASSIGN_OR_RETURN(
      const std::string log,
      store_->Get(BarrierKey(barrier, "log"), absl::ZeroDuration()));
  return ParseLog(log);
}

absl::StatusOr<std::vector<std::string>> RendezvousAttempt::ReadValues(
    int barrier) {
  TANDEM_ASSIGN_OR_RETURN(const std::string log,
                          store_->Get(BarrierKey(barrier, "values")));
  TANDEM_ASSIGN_OR_RETURN(ValuesByRank by_rank, ParseLog(log));
  std::vector<std::string> values(placement_.size);
  for (int rank = 0; rank < placement_.size; ++rank) {
    values[rank] = std::move(by_rank[rank]);
  }
  return values;
}

void RendezvousAttempt::DeleteClaim() {
  store_->Delete(ClaimKey(placement_.rank)).IgnoreError();
}

void RendezvousAttempt::DeleteBarriers(int barriers) {
  for (int barrier = 0; barrier < barriers; ++barrier) {
    for (const char* part : {"log", "count", "values", "verdict"}) {
      store_->Delete(BarrierKey(barrier, part)).IgnoreError();
    }
  }
}

std::string RendezvousAttempt::BarrierKey(int barrier,
                                          std::string_view part) const {
  return Key(absl::StrFormat("gate/%d/%s", barrier, part));
}

}  // namespace tandem::c10d
