#include "tandem/core/os/limits.h"

#include <fcntl.h>
#include <sched.h>
#include <sys/resource.h>
#include <unistd.h>

#include <algorithm>
#include <array>
#include <atomic>
#include <climits>
#include <cstdlib>
#include <fstream>
#include <limits>
#include <memory>
#include <numeric>
#include <thread>

#include "absl/strings/str_format.h"
#include "absl/strings/str_join.h"
#include "tandem/core/os/cgroup.h"

namespace tandem {
namespace {

// A ulimit on memory, which the kernel enforces by refusing a mapping.
struct MemoryUlimit {
  int resource;
  char flag;  // Its option of `ulimit`.
  // Which number in /proc/self/statm says how much of it is in use.
  size_t statm_field;
};
constexpr MemoryUlimit kAddressSpace = {RLIMIT_AS, 'v', 0};
constexpr MemoryUlimit kDataSegment = {RLIMIT_DATA, 'd', 5};

// Returns the soft limit on an RLIMIT_* `resource`, or SIZE_MAX for none.
size_t SoftLimit(int resource) {
  rlimit limit = {RLIM_INFINITY, RLIM_INFINITY};
  getrlimit(resource, &limit);
  return limit.rlim_cur;
}

// Returns how many bytes count towards `ulimit`, or 0 if /proc cannot be read.
size_t BytesInUse(const MemoryUlimit& ulimit) {
  // A buffer on the stack lets this work when the heap cannot grow.
  std::array<char, 256> buffer;
  std::ifstream statm;
  statm.rdbuf()->pubsetbuf(buffer.data(), buffer.size());
  statm.open("/proc/self/statm");
  size_t pages = 0;
  for (size_t field = 0; field <= ulimit.statm_field; ++field) statm >> pages;
  return pages * getpagesize();
}

// Checks that `ulimit` leaves `needed` bytes and the headroom.
absl::Status CheckUlimit(const MemoryUlimit& ulimit, size_t needed,
                         std::string_view purpose) {
  const size_t limit = SoftLimit(ulimit.resource);
  if (limit == SIZE_MAX) return absl::OkStatus();
  const size_t total = BytesInUse(ulimit) + needed + kMemoryHeadroomBytes;
  if (total <= limit) return absl::OkStatus();
  return absl::ResourceExhaustedError(
      absl::StrFormat("out of memory: %s needs the process to have %d KiB, but "
                      "ulimit -%c is %d",
                      purpose, total >> 10, ulimit.flag, limit >> 10));
}

// Returns the cgroup's limits, which it reads on first use. It takes no lock,
// since a child made by fork could inherit that held.
const CgroupLimits& OwnCgroup() {
  static constinit std::atomic<const CgroupLimits*> cached = nullptr;
  const CgroupLimits* limits = cached.load();
  if (limits != nullptr) return *limits;
  // Tests name a folder with a fake /proc and /sys.
  const char* const root = secure_getenv("TANDEM_TEST_SYSTEM_ROOT");
  auto fresh = std::make_unique<CgroupLimits>(
      ReadCgroupLimits(root != nullptr ? root : ""));
  return cached.compare_exchange_strong(limits, fresh.get()) ? *fresh.release()
                                                             : *limits;
}

// Appends a description of each ulimit on memory that is set.
void AppendMemoryUlimits(std::vector<std::string>& limits) {
  for (const MemoryUlimit& ulimit : {kAddressSpace, kDataSegment}) {
    if (const size_t bytes = SoftLimit(ulimit.resource); bytes != SIZE_MAX) {
      limits.push_back(
          absl::StrFormat("ulimit -%c is %d", ulimit.flag, bytes >> 10));
    }
  }
}

std::string InParentheses(const std::vector<std::string>& limits) {
  return limits.empty() ? "" : " (" + absl::StrJoin(limits, ", and ") + ")";
}

}  // namespace

std::vector<int> AllowedCores() {
  std::vector<int> cores;
  cpu_set_t allowed;
  if (sched_getaffinity(0, sizeof(allowed), &allowed) != 0) {
    // The machine has more cores than a cpu_set_t holds.
    cores.resize(std::max(std::thread::hardware_concurrency(), 1U));
    std::iota(cores.begin(), cores.end(), 0);
    return cores;
  }
  for (int core = 0; core < CPU_SETSIZE; ++core) {
    if (CPU_ISSET(core, &allowed)) cores.push_back(core);
  }
  return cores;
}

const std::map<uint64_t, double>& CpuQuotas() { return OwnCgroup().cpu_quotas; }

double TightestCpuQuota() {
  double tightest = std::numeric_limits<double>::infinity();
  for (const auto& [id, cores] : CpuQuotas()) {
    tightest = std::min(tightest, cores);
  }
  return tightest;
}

int UsableCoreCount() {
  return static_cast<int>(std::clamp(
      TightestCpuQuota(), 1.0, static_cast<double>(AllowedCores().size())));
}

size_t UsableMemoryBytes() {
  return std::min(static_cast<size_t>(sysconf(_SC_PHYS_PAGES)) * getpagesize(),
                  OwnCgroup().memory_bytes);
}

size_t MaxAddressBytes() { return SoftLimit(kAddressSpace.resource); }

size_t AddressBudget() {
  size_t left = MaxAddressBytes();
  if (left != SIZE_MAX) left -= std::min(left, BytesInUse(kAddressSpace));
  return std::min(left / 4, size_t{16} << 40);
}

size_t MaxFileBytes() { return SoftLimit(RLIMIT_FSIZE); }

size_t MaxDescriptors() {
  return std::min<size_t>(SoftLimit(RLIMIT_NOFILE), INT_MAX);
}

absl::Status CheckDescriptorsAvailable(size_t needed,
                                       std::string_view purpose) {
  const size_t limit = MaxDescriptors();
  // The kernel hands out the lowest free number, so the free ones are found
  // soonest from the top. Listing /proc/self/fd would itself need a descriptor.
  size_t available = 0;
  for (int fd = static_cast<int>(limit); fd > 0 && available < needed;) {
    if (fcntl(--fd, F_GETFD) < 0) ++available;
  }
  if (available >= needed) return absl::OkStatus();
  // Descriptors that were opened before the limit was lowered may lie above it.
  int enough = static_cast<int>(limit);
  for (size_t missing = needed - available; missing > 0; ++enough) {
    if (fcntl(enough, F_GETFD) < 0) --missing;
  }
  return absl::ResourceExhaustedError(absl::StrFormat(
      "%s needs %d file descriptors, but ulimit -n is %d, which leaves %d "
      "free; raise it to at least %d",
      purpose, needed, limit, available, enough));
}

absl::Status CheckMemoryAvailable(size_t needed, std::string_view purpose) {
  absl::Status status = CheckAddressesAvailable(needed, purpose);
  status.Update(CheckUlimit(kDataSegment, needed, purpose));
  return status;
}

absl::Status CheckAddressesAvailable(size_t needed, std::string_view purpose) {
  return CheckUlimit(kAddressSpace, needed, purpose);
}

std::string DescribeDescriptorLimit() {
  return absl::StrFormat(" (ulimit -n is %d)", MaxDescriptors());
}

std::string DescribeMemoryLimits() {
  std::vector<std::string> limits;
  AppendMemoryUlimits(limits);
  if (OwnCgroup().memory_bytes == UsableMemoryBytes()) {
    limits.push_back(absl::StrFormat("the cgroup's memory limit is %d bytes",
                                     OwnCgroup().memory_bytes));
  }
  return InParentheses(limits);
}

std::string DescribeThreadLimits() {
  const size_t threads = SoftLimit(RLIMIT_NPROC);
  std::vector<std::string> limits = {
      "ulimit -u is " +
      (threads == SIZE_MAX ? "unlimited" : std::to_string(threads))};
  // This is also the size of each thread's stack.
  if (const size_t stack = SoftLimit(RLIMIT_STACK); stack != SIZE_MAX) {
    limits.push_back(absl::StrFormat("ulimit -s is %d", stack >> 10));
  }
  // A thread is also refused, with the same error, if its stack does not fit.
  AppendMemoryUlimits(limits);
  if (OwnCgroup().threads != SIZE_MAX) {
    limits.push_back(
        absl::StrFormat("the cgroup's pids.max is %d", OwnCgroup().threads));
  }
  return InParentheses(limits);
}

}  // namespace tandem
