// Finds out how far a rank's Unix process group has got in ending, without
// reaping its leader. While the leader is a zombie, the kernel cannot reuse its
// pid, which is also the group's id, so the group can still be signalled
// safely.

#ifndef TANDEM_C10D_LAUNCH_UNIX_GROUP_H_
#define TANDEM_C10D_LAUNCH_UNIX_GROUP_H_

#include <sys/types.h>

#include <set>

namespace tandem::c10d {

// Returns those of the Unix process groups `groups` that certainly have no live
// member. A zombie is not live, so it does not matter whether anything reaps
// orphans. Returns no group if /proc is missing, or is that of another pid
// namespace.
std::set<pid_t> EndedUnixGroups(std::set<pid_t> groups);

}  // namespace tandem::c10d

#endif  // TANDEM_C10D_LAUNCH_UNIX_GROUP_H_
