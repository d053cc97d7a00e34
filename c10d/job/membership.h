// How a job changes its members: the protocol behind ProcessGroup::Regroup,
// ProcessGroup::Grow and InitOptions::join.
//
// The store holds one JobRecord for the job, which changes only by CompareSet.
// To go from epoch n to n + 1:
//
//   1. Each member stops using the group of epoch n, and lists itself as
//      present. If the job is growing, rank 0 invites the waiting processes,
//      and those list themselves too.
//   2. A member that has waited long enough proposes the processes that are
//      present, with a CompareSet from the record of epoch n. The first
//      proposal stands, and a member that is not in it is left out for good.
//   3. The processes in the new record form a group. If that fails, the members
//      among them go on to epoch n + 2, and the joiners ask again.
//   4. Each process on which it succeeds marks the record as formed, before it
//      closes its old group. One on which it alone has failed finds that mark
//      and gives up, where it would take the others for dead and go on alone.
//
// At most one group of a job can work, however slow any process is. Each epoch
// has one record, and so one group. Epoch n + 1 begins only after a member of
// epoch n has stopped using that group, where no collective can then succeed.
//
// The protocol reaches the outside only through a Participant, so that
// //tools/simulate can run it with a virtual clock.

#ifndef TANDEM_C10D_JOB_MEMBERSHIP_H_
#define TANDEM_C10D_JOB_MEMBERSHIP_H_

#include <string>

#include "absl/status/status.h"
#include "absl/status/statusor.h"
#include "absl/time/time.h"
#include "tandem/c10d/job/job_keys.h"
#include "tandem/c10d/job/job_record.h"
#include "tandem/c10d/store/store.h"

namespace tandem::c10d {

// One process's place in one epoch of a job.
struct JobPosition {
  JobKeys keys;
  JobRecord record;
  int rank = 0;
};

// What the protocol needs from the process that runs it.
class Participant {
 public:
  virtual ~Participant() = default;

  virtual Store& store() = 0;

  // Returns the time on a monotonic clock, since any fixed moment.
  virtual absl::Duration Now() = 0;
  virtual void Sleep(absl::Duration time) = 0;

  // Returns whether `rank`, of the group that this process is leaving, is known
  // to have died or closed that group.
  virtual bool HasLeft(int rank) = 0;

  // Forms the group at `position` together with its other members, and keeps
  // it. An error blames ranks as that group would have numbered them.
  virtual absl::Status FormGroup(const JobPosition& position) = 0;
};

struct EpochChange {
  // Why the group ends: its failure, or OK if it is growing.
  absl::Status cause;
  // As RegroupOptions::patience and min_size.
  absl::Duration timeout;
  int min_size = 1;
  // Waiting processes are admitted until the job has this many ranks.
  int max_size = 0;
};

// Takes a member from the epoch of `from` to a later one. It succeeds if the
// group of the last FormGroup is the job's, and fails with Aborted if the job
// went on without it.
absl::Status ChangeEpoch(Participant& self, const JobPosition& from,
                         const EpochChange& change);

// Asks any job called `name` to admit this process, whose unique id is `id`. It
// succeeds as ChangeEpoch does, and fails with DeadlineExceeded if no job has
// admitted the process within `timeout`.
absl::Status JoinJob(Participant& self, const std::string& name,
                     const std::string& id, absl::Duration timeout);

}  // namespace tandem::c10d

#endif  // TANDEM_C10D_JOB_MEMBERSHIP_H_
