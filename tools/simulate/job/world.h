#ifndef TANDEM_TOOLS_SIMULATE_JOB_WORLD_H_
#define TANDEM_TOOLS_SIMULATE_JOB_WORLD_H_

#include <cstdint>
#include <deque>
#include <map>
#include <memory>
#include <random>
#include <set>
#include <string>
#include <vector>

#include "absl/status/status.h"
#include "absl/time/time.h"
#include "tandem/c10d/job/job_record.h"
#include "tandem/c10d/store/memory_store.h"
#include "tandem/tools/simulate/job/virtual_time.h"

namespace tandem::simulate {

// The timeout of a simulated job's operations, store calls and votes.
inline constexpr absl::Duration kJobTimeout = absl::Seconds(5);

// What has happened to one process. Each time is when that fault ends.
struct ProcessState {
  bool has_ended = false;
  // When its peers notice that it has ended: at once after a kill, and seconds
  // later if its host has vanished.
  absl::Duration end_shows_at = absl::InfiniteDuration();
  absl::Duration stopped_until;
  absl::Duration cut_from_store_until;
  absl::Duration cut_from_peers_until;
  // Whether its next group will fail on it alone, and whether one has.
  bool will_miss_verdict = false;
  bool has_missed_verdict = false;
  bool is_member = false;  // Whether it has been in a group.
};

// A model of one epoch's group. It keeps the promises on which the protocol
// relies: creation has one verdict, and a collective succeeds on a rank only
// once all ranks have entered it.
struct GroupState {
  c10d::JobRecord record;
  std::vector<ProcessState*> processes;  // By rank. Null until it arrives.
  bool has_formed = false;
  absl::Status failure;  // Of its creation, or of a collective.
  std::set<int> closed;  // The ranks that have moved on to a later group.

  std::vector<int64_t> entered;  // How many collectives, by rank.
  int64_t completed = 0;         // How many all ranks have entered.
  std::set<int64_t> growing;     // Those in which rank 0 saw a joiner.
};

// All that the processes of one simulated job share.
struct World {
  explicit World(uint32_t seed) : random(seed) {}

  int Below(size_t limit) { return static_cast<int>(random() % limit); }

  // Returns a time below `limit`, with each power of two about equally likely.
  absl::Duration TimeBelow(absl::Duration limit) {
    const absl::Duration bound = limit / (1 << Below(10));
    return bound * Below(1000) / 1000;
  }

  // Records the first thing that goes wrong, and ends the run.
  void Violate(const std::string& what) {
    if (violation.empty()) violation = what;
    is_over = true;
  }

  std::mt19937 random;
  VirtualTime time;
  const std::shared_ptr<c10d::Store> store =
      std::make_shared<c10d::MemoryStore>();
  absl::Duration store_down_until;
  std::deque<ProcessState> processes;
  std::map<int64_t, GroupState> groups;  // By epoch.

  int64_t working_epoch = 0;  // The latest in which a collective completed.
  bool is_over = false;       // Once set, every process ends.
  std::string violation;
};

}  // namespace tandem::simulate

#endif  // TANDEM_TOOLS_SIMULATE_JOB_WORLD_H_
