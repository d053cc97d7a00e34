// What the process may really use: the least of what the host has, what its
// container (cgroup) allows, and what `ulimit` allows. Code that sizes threads,
// spinning or pools asks here, and not the host.
//
// The cgroup is read once, and the other limits at each call. Nothing here
// raises a limit. All functions are thread-safe.

#ifndef TANDEM_CORE_OS_LIMITS_H_
#define TANDEM_CORE_OS_LIMITS_H_

#include <cstddef>
#include <cstdint>
#include <map>
#include <string>
#include <string_view>
#include <vector>

#include "absl/status/status.h"

namespace tandem {

// Returns the numbers of the cores on which the calling thread may run. The
// result is never empty.
std::vector<int> AllowedCores();

// Returns the CPU quota, in cores, of each cgroup that limits this process, by
// the cgroup's id. Processes of one kernel that list the same id share that
// quota, even from different containers.
const std::map<uint64_t, double>& CpuQuotas();

// Returns the smallest of CpuQuotas(), or infinity if there is none.
double TightestCpuQuota();

// Returns how many threads can be kept busy at once: the allowed cores, or the
// whole cores of the tightest quota if that is less. It is at least 1.
int UsableCoreCount();

// Returns the host's physical memory, or the cgroup's limit if that is less.
size_t UsableMemoryBytes();

// Returns the limit set by `ulimit -v`, or SIZE_MAX if there is none.
size_t MaxAddressBytes();

// Returns how many bytes of address space one allocator or group should reserve
// at most by default: a quarter of what `ulimit -v` leaves, up to 16 TiB.
size_t AddressBudget();

// Returns the limit set by `ulimit -f`, which applies to memory files too.
size_t MaxFileBytes();

// Returns the limit set by `ulimit -n`.
size_t MaxDescriptors();

// Checks that the process could open `needed` more file descriptors now. If
// not, returns a ResourceExhausted error that names `ulimit -n` and the value
// that would suffice. `purpose` is the subject of its message, such as "a gloo
// group of 400 ranks". Nothing is reserved.
absl::Status CheckDescriptorsAvailable(size_t needed, std::string_view purpose);

// The part of `ulimit -v` and `ulimit -d` that Tandem's large allocations leave
// alone. Code that runs out of memory in a small one cannot even build an
// error, and in Gloo or on a library thread it ends the process.
inline constexpr size_t kMemoryHeadroomBytes = size_t{8} << 20;

// Checks that those two limits leave `needed` bytes and the headroom. Its error
// is like that of CheckDescriptorsAvailable. Pass 0 for memory that has just
// been allocated. It takes a microsecond, or several if a limit is set.
absl::Status CheckMemoryAvailable(size_t needed, std::string_view purpose);

// Checks `ulimit -v` alone, for a shared mapping, which `ulimit -d` ignores.
absl::Status CheckAddressesAvailable(size_t needed, std::string_view purpose);

// Each of these names the limits on one resource, for the end of an error
// message, as in " (ulimit -n is 1024)". The one for memory returns "" if no
// limit is set.
std::string DescribeDescriptorLimit();
std::string DescribeMemoryLimits();
std::string DescribeThreadLimits();

}  // namespace tandem

#endif  // TANDEM_CORE_OS_LIMITS_H_
