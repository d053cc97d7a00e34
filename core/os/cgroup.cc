#include "tandem/core/os/cgroup.h"

#include <sys/stat.h>

#include <algorithm>
#include <filesystem>
#include <fstream>
#include <vector>

#include "absl/strings/escaping.h"
#include "absl/strings/match.h"
#include "absl/strings/str_split.h"

namespace tandem {
namespace {

// A mount of a cgroup file system.
struct Mount {
  // The cgroup that appears at `folder`. In a container it need not be "/".
  std::string top_cgroup;
  std::string folder;
  // For version 1, a list such as "rw,cpu,cpuacct". Empty for version 2.
  std::string options;
};

// Returns the mounts of cgroup file systems. A line of mountinfo reads
// "ID PARENT DEVICE TOP FOLDER ... - TYPE SOURCE OPTIONS".
std::vector<Mount> ReadMounts(const std::string& root) {
  std::vector<Mount> mounts;
  std::ifstream file(root + "/proc/self/mountinfo");
  for (std::string line; std::getline(file, line);) {
    if (!absl::StrContains(line, " - cgroup")) continue;
    const std::vector<std::string> fields = absl::StrSplit(line, ' ');
    Mount mount;
    // A space in a path is written as \040.
    if (fields.size() < 9 || !absl::CUnescape(fields[3], &mount.top_cgroup) ||
        !absl::CUnescape(fields[4], &mount.folder)) {
      continue;
    }
    if (!absl::StrContains(line, " - cgroup2 ")) mount.options = fields.back();
    mounts.push_back(std::move(mount));
  }
  return mounts;
}

// Returns whether `mount` shows the hierarchy that has `controllers`, a list
// such as "cpu,cpuacct". The list of the version 2 hierarchy is empty.
bool Shows(const Mount& mount, const std::string& controllers) {
  if (controllers.empty()) return mount.options.empty();
  return absl::StrContains("," + mount.options + ",", "," + controllers + ",");
}

// Lowers `limit` to the number that `file` has next, unless it has "max" or
// nothing.
void LowerTo(std::istream&& file, size_t& limit) {
  if (size_t number = 0; file >> number) limit = std::min(limit, number);
}

// Adds the limits of the one cgroup in `folder`, of either version.
void AddLimitsOf(const std::filesystem::path& folder, CgroupLimits& limits) {
  // With no quota, version 2 has "max" and version 1 has -1.
  double quota = 0;
  double period = 0;
  if (!(std::ifstream(folder / "cpu.max") >> quota >> period)) {
    std::ifstream(folder / "cpu.cfs_quota_us") >> quota;
    std::ifstream(folder / "cpu.cfs_period_us") >> period;
  }
  struct stat info = {};
  if (quota > 0 && period > 0 && stat(folder.c_str(), &info) == 0) {
    limits.cpu_quotas[info.st_ino] = quota / period;
  }

  LowerTo(std::ifstream(folder / "pids.max"), limits.threads);
  LowerTo(std::ifstream(folder / "memory.max"), limits.memory_bytes);
  LowerTo(std::ifstream(folder / "memory.limit_in_bytes"), limits.memory_bytes);
}

}  // namespace

CgroupLimits ReadCgroupLimits(const std::string& root) {
  CgroupLimits limits;
  const std::vector<Mount> mounts = ReadMounts(root);
  std::ifstream file(root + "/proc/self/cgroup");
  // Each line reads "ID:CONTROLLERS:CGROUP", for one hierarchy.
  for (std::string line; std::getline(file, line);) {
    const std::vector<std::string> fields =
        absl::StrSplit(line, absl::MaxSplits(':', 2));
    for (const Mount& mount : mounts) {
      if (fields.size() != 3 || !Shows(mount, fields[1])) continue;
      const std::filesystem::path below_top =
          std::filesystem::path(fields[2]).lexically_relative(mount.top_cgroup);
      if (below_top.empty() || *below_top.begin() == "..") continue;
      std::filesystem::path folder = root + mount.folder;
      AddLimitsOf(folder, limits);
      for (const std::filesystem::path& name : below_top) {
        if (name != ".") AddLimitsOf(folder /= name, limits);
      }
    }
  }
  return limits;
}

}  // namespace tandem
