#ifndef TANDEM_C10D_JOB_JOB_RECORD_H_
#define TANDEM_C10D_JOB_JOB_RECORD_H_

#include <cstdint>
#include <optional>
#include <string>
#include <string_view>
#include <vector>

#include "absl/status/statusor.h"

namespace tandem::c10d {

// The members of a job in one epoch. A job is a sequence of groups, each of
// which replaces the one before, and an epoch is a group's number in it.
//
// The store holds the latest record of each job, as the text "<version> <epoch>
// <initial size> <1 if formed, or 0>" followed by each member's id, all
// separated by spaces.
struct JobRecord {
  // Returns the record of a job's first group, which has `size` ranks.
  static JobRecord First(int size);

  // Parses the result of Serialize.
  static absl::StatusOr<JobRecord> Parse(const std::string& text);

  std::string Serialize() const;

  // Returns the rank of the member with `id`, or nullopt if there is none.
  std::optional<int> RankOf(std::string_view id) const;

  // Returns each member's rank in `earlier`, or -1 for one that is not in it.
  std::vector<int> RanksIn(const JobRecord& earlier) const;

  int size() const { return static_cast<int>(members.size()); }

  bool operator==(const JobRecord&) const = default;

  int64_t epoch = 0;
  int initial_size = 0;  // Of the job's first group.

  // The members' ids, by rank. A process keeps its id for life. It is its rank
  // in the first group, or a random text if it joined later.
  std::vector<std::string> members;

  // Whether some member has seen the epoch's group form.
  bool has_formed = false;
};

}  // namespace tandem::c10d

#endif  // TANDEM_C10D_JOB_JOB_RECORD_H_
