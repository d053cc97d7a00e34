#include "tandem/c10d/launch/unix_group.h"

#include <unistd.h>

#include <filesystem>
#include <optional>
#include <string>
#include <system_error>
#include <vector>

#include "absl/strings/numbers.h"
#include "tandem/core/os/process.h"

namespace tandem::c10d {
namespace {

// How many times EndedUnixGroups lists the processes at most. The bound is for
// a host on which short-lived processes never stop appearing.
constexpr int kMaxListings = 8;

// Returns the pids of all processes, or nullopt if /proc cannot be read or is
// that of another pid namespace.
std::optional<std::vector<pid_t>> ListProcesses() {
  namespace fs = std::filesystem;
  std::error_code error;
  if (fs::read_symlink("/proc/self", error) != std::to_string(getpid())) {
    return std::nullopt;
  }
  std::vector<pid_t> pids;
  for (fs::directory_iterator entry("/proc", error), end;
       !error && entry != end; entry.increment(error)) {
    pid_t pid = 0;
    if (absl::SimpleAtoi(entry->path().filename().string(), &pid)) {
      pids.push_back(pid);
    }
  }
  if (error) return std::nullopt;
  return pids;
}

}  // namespace

// kill(-group, 0) cannot answer this, because it counts zombies.
//
// A member may fork and exit between being listed and being examined, and its
// child is then missing from the list. So the processes are listed again, until
// no newly listed process can have done that.
std::set<pid_t> EndedUnixGroups(std::set<pid_t> groups) {
  std::set<pid_t> examined;
  for (int listing = 0; listing < kMaxListings && !groups.empty(); ++listing) {
    const std::optional<std::vector<pid_t>> pids = ListProcesses();
    if (!pids) break;
    bool may_have_missed_one = false;
    for (const pid_t pid : *pids) {
      if (!examined.insert(pid).second) continue;
      const pid_t group = getpgid(pid);
      if (group >= 0 && !groups.contains(group)) continue;
      if (group < 0 || HasEnded(pid)) {
        may_have_missed_one = true;
      } else {
        groups.erase(group);
      }
    }
    if (!may_have_missed_one) return groups;
  }
  return {};
}

}  // namespace tandem::c10d
