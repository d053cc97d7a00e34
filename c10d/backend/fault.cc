// Implements c10d/fault.h.
//
// The ranks that an error blames are a payload of its Status, as a rank list
// such as "0,3-7". An encoded Status is "<code> <rank list> <message>".

#include "tandem/c10d/fault.h"

#include <algorithm>
#include <optional>
#include <utility>

#include "absl/strings/cord.h"
#include "absl/strings/numbers.h"
#include "absl/strings/str_join.h"
#include "absl/strings/str_split.h"
#include "tandem/core/status.h"

namespace tandem::c10d {
namespace {

constexpr char kPayload[] = "tandem/ranks_at_fault";

// Ranks in a parsed list must be below this, which is more than any group has.
// It keeps a damaged list such as "0-2000000000" from exhausting memory.
constexpr int kRankLimit = 1 << 16;

// Formats ascending `ranks` as a list, with consecutive ranks joined as "3-7".
std::string FormatRankList(absl::Span<const int> ranks, const char* separator) {
  std::vector<std::string> runs;
  for (size_t first = 0, last = 0; first < ranks.size(); first = ++last) {
    while (last + 1 < ranks.size() && ranks[last + 1] == ranks[last] + 1) {
      ++last;
    }
    runs.push_back(first == last
                       ? std::to_string(ranks[first])
                       : absl::StrFormat("%d-%d", ranks[first], ranks[last]));
  }
  return absl::StrJoin(runs, separator);
}

// Parses a rank list separated by commas. Returns nullopt if it is malformed.
std::optional<std::vector<int>> ParseRankList(const std::string& list) {
  std::vector<int> ranks;
  for (const auto run : absl::StrSplit(list, ',', absl::SkipEmpty())) {
    const std::pair<std::string, std::string> ends =
        absl::StrSplit(run, absl::MaxSplits('-', 1));
    int first = 0;
    int last = 0;
    if (!absl::SimpleAtoi(ends.first, &first) ||
        !absl::SimpleAtoi(ends.second.empty() ? ends.first : ends.second,
                          &last) ||
        last >= kRankLimit || (!ranks.empty() && first <= ranks.back())) {
      return std::nullopt;
    }
    for (int rank = first; rank <= last; ++rank) ranks.push_back(rank);
  }
  return ranks;
}

// Returns the rank list in the payload of `error`, or "" if there is none.
std::string RankListOf(const absl::Status& error) {
  return std::string(error.GetPayload(kPayload).value_or(absl::Cord()));
}

}  // namespace

std::vector<int> RanksAtFault(const absl::Status& error) {
  return ParseRankList(RankListOf(error)).value_or(std::vector<int>());
}

bool IsLossOfARank(const absl::Status& error, int own_rank) {
  return IsLossOfARank(error.code(), RanksAtFault(error), own_rank);
}

bool IsLossOfARank(absl::StatusCode code, absl::Span<const int> at_fault,
                   int own_rank) {
  if (at_fault.empty()) return false;
  if (code == absl::StatusCode::kCancelled) {
    return at_fault.size() > 1 || at_fault[0] != own_rank;
  }
  return code == absl::StatusCode::kUnavailable ||
         code == absl::StatusCode::kDeadlineExceeded;
}

absl::Status Blame(absl::Status error, std::vector<int> ranks) {
  std::ranges::sort(ranks);
  ranks.erase(std::unique(ranks.begin(), ranks.end()), ranks.end());
  error.ErasePayload(kPayload);
  if (!ranks.empty()) {
    // The Cord is made from a view, because Clang 18 and g++ give
    // Cord(std::string&&) different symbols.
    const std::string list = FormatRankList(ranks, ",");
    error.SetPayload(kPayload, absl::Cord(absl::string_view(list)));
  }
  return error;
}

absl::Status JoinFaults(absl::Span<const absl::Status> errors) {
  constexpr size_t kShown = 6;
  std::vector<int> ranks;
  std::vector<std::string> messages;
  for (const absl::Status& error : errors) {
    for (const int rank : RanksAtFault(error)) ranks.push_back(rank);
    if (messages.size() < kShown) messages.emplace_back(error.message());
  }
  if (errors.size() > kShown) {
    messages.push_back(absl::StrFormat("and %d more", errors.size() - kShown));
  }
  return Blame({errors[0].code(), absl::StrJoin(messages, "; ")},
               std::move(ranks));
}

std::string EncodeStatus(const absl::Status& status, size_t max_bytes) {
  std::string list = RankListOf(status);
  // Cut a long list at a comma, so that it still parses and leaves half of the
  // room for the message.
  if (list.size() > max_bytes / 2) list.resize(list.rfind(',', max_bytes / 2));
  return absl::StrFormat("%d %s %s", static_cast<int>(status.code()), list,
                         status.message())
      .substr(0, max_bytes);
}

absl::Status DecodeStatus(std::string_view text) {
  const std::vector<std::string> fields =
      absl::StrSplit(std::string(text), absl::MaxSplits(' ', 2));
  int code = 0;
  std::optional<std::vector<int>> ranks;
  if (fields.size() == 3 && absl::SimpleAtoi(fields[0], &code)) {
    ranks = ParseRankList(fields[1]);
  }
  if (!ranks || code < 0 ||
      code > static_cast<int>(absl::StatusCode::kUnauthenticated)) {
    return DataLoss("another rank's report is damaged");
  }
  return Blame({static_cast<absl::StatusCode>(code), fields[2]},
               *std::move(ranks));
}

std::string DescribeRanks(absl::Span<const int> ranks) {
  return absl::StrFormat("%s %s", ranks.size() == 1 ? "rank" : "ranks",
                         FormatRankList(ranks, ", "));
}

}  // namespace tandem::c10d
