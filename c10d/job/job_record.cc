#include "tandem/c10d/job/job_record.h"

#include <algorithm>
#include <map>

#include "absl/strings/numbers.h"
#include "absl/strings/str_join.h"
#include "absl/strings/str_split.h"
#include "tandem/core/status.h"

namespace tandem::c10d {
namespace {

constexpr int kRecordVersion = 1;

}  // namespace

JobRecord JobRecord::First(int size) {
  JobRecord record = {.initial_size = size, .has_formed = true};
  for (int rank = 0; rank < size; ++rank) {
    record.members.push_back(std::to_string(rank));
  }
  return record;
}

absl::StatusOr<JobRecord> JobRecord::Parse(const std::string& text) {
  constexpr size_t kNumbers = 4;
  const std::vector<std::string> words = absl::StrSplit(text, ' ');
  int version = 0;
  if (absl::SimpleAtoi(words[0], &version) && version > kRecordVersion) {
    return FailedPrecondition(
        "the job's record has version %d, from a newer Tandem", version);
  }
  JobRecord record;
  if (version != kRecordVersion || words.size() <= kNumbers ||
      !absl::SimpleAtoi(words[1], &record.epoch) ||
      !absl::SimpleAtoi(words[2], &record.initial_size) ||
      !absl::SimpleAtob(words[3], &record.has_formed)) {
    return DataLoss("the store holds a damaged record of the job");
  }
  record.members.assign(words.begin() + kNumbers, words.end());
  return record;
}

std::string JobRecord::Serialize() const {
  return absl::StrFormat("%d %d %d %d %s", kRecordVersion, epoch, initial_size,
                         has_formed, absl::StrJoin(members, " "));
}

std::optional<int> JobRecord::RankOf(std::string_view id) const {
  const auto found = std::ranges::find(members, id);
  if (found == members.end()) return std::nullopt;
  return static_cast<int>(found - members.begin());
}

std::vector<int> JobRecord::RanksIn(const JobRecord& earlier) const {
  std::map<std::string_view, int> earlier_ranks;
  for (int rank = 0; rank < earlier.size(); ++rank) {
    earlier_ranks[earlier.members[rank]] = rank;
  }
  std::vector<int> ranks;
  for (const std::string& id : members) {
    const auto found = earlier_ranks.find(id);
    ranks.push_back(found == earlier_ranks.end() ? -1 : found->second);
  }
  return ranks;
}

}  // namespace tandem::c10d
