// Reads the limits of a process's cgroups, of version 1 or 2, for limits.h.

#ifndef TANDEM_CORE_OS_CGROUP_H_
#define TANDEM_CORE_OS_CGROUP_H_

#include <cstddef>
#include <cstdint>
#include <map>
#include <string>

namespace tandem {

// The limits of a process's own cgroups and of their ancestors.
struct CgroupLimits {
  // Each CPU quota, in cores, by the inode number of its cgroup's folder.
  std::map<uint64_t, double> cpu_quotas;
  // The tightest limits on memory and on threads. SIZE_MAX stands for none.
  size_t memory_bytes = SIZE_MAX;
  size_t threads = SIZE_MAX;
};

// Reads this process's limits from the files under `root`, which is "" except
// in tests. A file that is missing or malformed sets no limit, and neither does
// an ancestor that the container's mounts hide.
CgroupLimits ReadCgroupLimits(const std::string& root);

}  // namespace tandem

#endif  // TANDEM_CORE_OS_CGROUP_H_
