// Runs the real membership protocol, c10d/job/membership.h, through seeded
// faults. The store's table is real too. The processes, their groups, the
// network and the clock are models.

#ifndef TANDEM_TOOLS_SIMULATE_JOB_SIMULATED_JOB_H_
#define TANDEM_TOOLS_SIMULATE_JOB_SIMULATED_JOB_H_

#include <cstdint>
#include <string>

namespace tandem::simulate {

// The totals of any number of runs.
struct JobTotals {
  int64_t jobs = 0;
  int64_t faults = 0;
  int64_t epochs = 0;
  int64_t joins = 0;
  // The jobs that ended because no member was left, as when the store was down
  // for longer than their timeout. All others ended at full size.
  int64_t lost = 0;
};

// Runs the job of `seed`, and adds to `totals`. Returns what went wrong, or an
// empty string.
//
// The job has 2 to 6 ranks, and a launcher that replaces any process that ends.
// Up to five faults hit it, often within milliseconds of each other: a kill, a
// host that vanishes, a stop, a lost verdict on a new group, a restart of the
// store, or a link that is cut to the store, the peers or both. These must
// hold:
//
//   - No epoch has two groups, and no group works after a later one has.
//   - The job gets back to full size, unless it has no member left.
//   - If all faults are kills or are brief, no other member is lost.
//   - In the end the store holds no key of an ended epoch.
std::string RunJob(uint32_t seed, JobTotals& totals);

}  // namespace tandem::simulate

#endif  // TANDEM_TOOLS_SIMULATE_JOB_SIMULATED_JOB_H_
