// Implements c10d/member.h.

#include "tandem/c10d/member.h"

#include <sys/stat.h>
#include <unistd.h>

#include <algorithm>
#include <array>
#include <bit>
#include <climits>
#include <fstream>
#include <limits>
#include <utility>

#include "absl/strings/escaping.h"
#include "absl/strings/numbers.h"
#include "absl/strings/str_format.h"
#include "absl/strings/str_split.h"
#include "tandem/c10d/fault.h"
#include "tandem/core/os/limits.h"
#include "tandem/core/os/process.h"
#include "tandem/core/status.h"

namespace tandem::c10d {
namespace {

// Returns the inode number of a file in /proc/self/ns, which identifies that
// namespace within one kernel. Returns "0" if the file cannot be examined.
std::string NamespaceId(const char* path) {
  struct stat info = {};
  stat(path, &info);
  return std::to_string(info.st_ino);
}

// Returns whether a pid means the same process to both members. A cloned
// machine has the same boot id and pid namespace, so they must also be local to
// each other, which the rendezvous has verified.
bool SharePids(const Member& a, const Member& b) {
  return a.IsLocalTo(b) && a.pid_space_id == b.pid_space_id;
}

// Returns whether some core may be used by both members.
bool ShareACore(const Member& a, const Member& b) {
  if (a.kernel_id != b.kernel_id) return false;
  for (size_t i = 0; i < std::min(a.core_mask.size(), b.core_mask.size());
       ++i) {
    if ((a.core_mask[i] & b.core_mask[i]) != 0) return true;
  }
  return false;
}

// Returns the core mask in Base64, and then ",<id>:<cores>" for each quota.
std::string SerializeCores(const Member& member) {
  std::string text = absl::Base64Escape(member.core_mask);
  for (const auto& [id, cores] : member.cpu_quotas) {
    absl::StrAppendFormat(&text, ",%d:%g", id, cores);
  }
  return text;
}

// Parses the result of SerializeCores into `member`. Returns whether it could.
bool ParseCores(const std::string& text, Member& member) {
  const std::vector<std::string> items = absl::StrSplit(text, ',');
  for (const std::string& quota : absl::MakeSpan(items).subspan(1)) {
    const std::pair<std::string, std::string> parts =
        absl::StrSplit(quota, ':');
    uint64_t id = 0;
    double cores = 0;
    if (!absl::SimpleAtoi(parts.first, &id) ||
        !absl::SimpleAtod(parts.second, &cores) || !(cores > 0)) {
      return false;
    }
    member.cpu_quotas[id] = cores;
  }
  return absl::Base64Unescape(items[0], &member.core_mask);
}

}  // namespace

Member Member::ThisProcess(int rank) {
  Member member = {.rank = rank, .pid = getpid()};
  std::array<char, HOST_NAME_MAX + 1> host = {};
  gethostname(host.data(), host.size() - 1);
  member.host = host.data();

  // Without a boot id, the host's name stands in, in hex so that it has no
  // spaces.
  if (!(std::ifstream("/proc/sys/kernel/random/boot_id") >> member.kernel_id)) {
    member.kernel_id = absl::BytesToHexString(member.host);
  }
  member.network_id = NamespaceId("/proc/self/ns/net");
  member.pid_space_id = NamespaceId("/proc/self/ns/pid");

  const std::vector<int> cores = AllowedCores();
  member.core_mask.resize(cores.back() / CHAR_BIT + 1);
  for (const int core : cores) {
    member.core_mask[core / CHAR_BIT] |=
        static_cast<char>(1 << (core % CHAR_BIT));
  }
  member.cpu_quotas = CpuQuotas();
  return member;
}

std::optional<Member> Member::Parse(std::string_view text) {
  const std::vector<std::string> fields =
      absl::StrSplit(std::string(text), absl::MaxSplits(' ', 6));
  Member member;
  if (fields.size() != 7 || !absl::SimpleAtoi(fields[0], &member.rank) ||
      !absl::SimpleAtoi(fields[1], &member.pid) ||
      !ParseCores(fields[5], member)) {
    return std::nullopt;
  }
  member.kernel_id = fields[2];
  member.network_id = fields[3];
  member.pid_space_id = fields[4];
  member.host = fields[6];
  return member;
}

// The host's name comes last, because it is the only field that may hold
// spaces.
std::string Member::Serialize() const {
  return absl::StrFormat("%d %d %s %s %s %s %s", rank, pid, kernel_id,
                         network_id, pid_space_id, SerializeCores(*this), host);
}

bool Member::SeesDead(const Member& other) const {
  return SharePids(*this, other) && HasEnded(other.pid);
}

bool Member::SeesStopped(const Member& other) const {
  return SharePids(*this, other) && IsStopped(other.pid);
}

std::string Member::Describe() const {
  return absl::StrFormat("rank %d (pid %d on %s)", rank, pid, host);
}

absl::Status Member::Died() const {
  return Blame(
      Unavailable("%s died, or exited without closing the group", Describe()),
      {rank});
}

absl::Status Member::ClosedTooSoon() const {
  return Blame(Unavailable("%s has closed the group", Describe()), {rank});
}

absl::Status Member::Absent(std::string_view how,
                            const std::optional<Signature>& last_seen) const {
  return Blame(
      DeadlineExceeded("%s %s, and %s", Describe(), how,
                       last_seen ? "was last seen in " + last_seen->Describe()
                                 : "was seen in no collective"),
      {rank});
}

bool AreOnOneHost(absl::Span<const Member> members) {
  return std::ranges::all_of(members, [&](const Member& member) {
    return member.IsLocalTo(members[0]);
  });
}

double QuotaShare(absl::Span<const Member> members, int rank) {
  const Member& self = members[rank];
  double share = std::numeric_limits<double>::infinity();
  for (const auto& quota : self.cpu_quotas) {
    const auto sharers =
        std::ranges::count_if(members, [&](const Member& other) {
          return other.kernel_id == self.kernel_id &&
                 other.cpu_quotas.contains(quota.first);
        });
    share = std::min(share, quota.second / static_cast<double>(sharers));
  }
  return share;
}

double CoreShare(absl::Span<const Member> members, int rank) {
  const Member& self = members[rank];
  int cores = 0;
  for (const char bits : self.core_mask) {
    cores += std::popcount(static_cast<unsigned char>(bits));
  }
  const auto competitors = std::count_if(
      members.begin(), members.end(),
      [&](const Member& other) { return ShareACore(self, other); });
  return std::min(static_cast<double>(cores) /
                      static_cast<double>(std::max<int64_t>(competitors, 1)),
                  QuotaShare(members, rank));
}

}  // namespace tandem::c10d
