#ifndef TANDEM_C10D_JOB_JOB_KEYS_H_
#define TANDEM_C10D_JOB_JOB_KEYS_H_

#include <cstdint>
#include <set>
#include <string>
#include <string_view>

#include "absl/status/status.h"
#include "absl/status/statusor.h"
#include "tandem/c10d/store/store.h"

namespace tandem::c10d {

// Names the keys of one job. They are under "tandem/<name>/", as are those of
// the Rendezvous of its first group:
//
//   joiners/waiting     "<id> " for each process that asks to join any job of
//                       this name.
//   joiners/invitation  "<job id> <epoch>" while a job admits those processes.
//   <job id>/record     The JobRecord. It is created when the first epoch ends.
//                       It is never deleted, since a member that was stopped
//                       may resume at any time, and must learn that it is out.
//   <job id>/epoch/<n>/present  "<id> " for each process that is ready to be in
//                               epoch n.
//   <job id>/epoch/<n>/...      The keys of the Rendezvous of epoch n.
//   <job id>/...                The keys of the Rendezvous of epoch 0.
struct JobKeys {
  std::string Waiting() const { return "tandem/" + name + "/joiners/waiting"; }
  std::string Invitation() const {
    return "tandem/" + name + "/joiners/invitation";
  }
  std::string Record() const { return Prefix() + "record"; }
  std::string Present(int64_t epoch) const {
    return "tandem/" + GroupName(epoch) + "/present";
  }

  // Returns the name under which the ranks of `epoch` meet.
  std::string GroupName(int64_t epoch) const {
    return name + "/" + job_id + "/epoch/" + std::to_string(epoch);
  }

  // Returns the start of every key that belongs to this job alone.
  std::string Prefix() const { return "tandem/" + name + "/" + job_id + "/"; }

  std::string name;    // InitOptions::name.
  std::string job_id;  // Rendezvous::id of the first group.
};

// Returns the ids in the list at `key`, and none if the key is missing. A
// store that does not answer gives none too, since every caller asks again.
absl::StatusOr<std::set<std::string>> ReadIds(Store& store,
                                              const std::string& key);

// Adds `id` to the list at `key` unless it is there, and returns the list.
absl::StatusOr<std::set<std::string>> EnsureListed(Store& store,
                                                   const std::string& key,
                                                   const std::string& id);

// Deletes the keys that a job no longer needs once the group of `epoch` has
// formed. It finds them by listing the store, so it also deletes what dead or
// late ranks have left. Errors are ignored: the next call tries again.
void DeleteEndedEpochs(Store& store, const JobKeys& keys, int64_t epoch);

}  // namespace tandem::c10d

#endif  // TANDEM_C10D_JOB_JOB_KEYS_H_
