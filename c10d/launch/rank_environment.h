// Builds the environment of the processes that the launcher starts.

#ifndef TANDEM_C10D_LAUNCH_RANK_ENVIRONMENT_H_
#define TANDEM_C10D_LAUNCH_RANK_ENVIRONMENT_H_

#include <map>
#include <string>

#include "tandem/c10d/launch.h"
#include "tandem/c10d/launch/launch_record.h"
#include "tandem/c10d/launch/placement.h"

namespace tandem::c10d::launcher {

// What distinguishes one process of a node from the others.
struct RankRole {
  int local_rank;
  bool joins;  // Whether it joins a running job, in place of creating one.
  std::string member_key;  // Empty if the launcher replaces no ranks.
};

// Returns the variables to set for a process of `node`, in the job of `record`.
std::map<std::string, std::string> RankEnvironment(const LaunchOptions& options,
                                                   const StoreAddress& store,
                                                   const LaunchRecord& record,
                                                   const Node& node,
                                                   const RankRole& role);

}  // namespace tandem::c10d::launcher

#endif  // TANDEM_C10D_LAUNCH_RANK_ENVIRONMENT_H_
