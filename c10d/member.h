#ifndef TANDEM_C10D_MEMBER_H_
#define TANDEM_C10D_MEMBER_H_

#include <optional>
#include <string>
#include <string_view>
#include <vector>

#include "absl/status/status.h"
#include "absl/types/span.h"
#include "tandem/c10d/signature.h"

namespace tandem::c10d {

// Who one rank of a group is, and where it really runs.
struct Member {
  static Member ThisProcess(int rank);

  // The inverse of Serialize; nothing if `text` is malformed.
  static std::optional<Member> Parse(std::string_view text);
  std::string Serialize() const;

  // Whether the two can reach each other's local sockets, and so share memory.
  bool IsLocalTo(const Member& other) const {
    return kernel_id == other.kernel_id && network_id == other.network_id;
  }

  bool IsSameProcessAs(const Member& other) const {
    return IsLocalTo(other) && pid == other.pid;
  }

  // Whether `other` is known to have ended. Only a process of the same kernel
  // and pid namespace can be.
  bool SeesDead(const Member& other) const;

  // Likewise, whether it is known to be stopped, as by SIGSTOP or a debugger.
  bool SeesStopped(const Member& other) const;

  // As "rank 2 (pid 4711 on node7)".
  std::string Describe() const;

  // What every backend says of a peer that it misses. Each blames this rank.
  absl::Status Died() const;
  absl::Status ClosedTooSoon() const;
  absl::Status Absent(std::string_view how,
                      const std::optional<Signature>& last_seen) const;

  int rank = 0;
  int pid = 0;
  std::string host;
  std::string kernel_id;     // Changes with every boot.
  std::string network_id;    // Of the network namespace.
  std::string pid_space_id;  // Of the pid namespace.
  std::string core_mask;     // The cores it may use, one bit each.
};

bool AreOnOneHost(absl::Span<const Member> members);

// The cores that `rank` may use, divided by the members that compete for them.
double CoreShare(absl::Span<const Member> members, int rank);

}  // namespace tandem::c10d

#endif  // TANDEM_C10D_MEMBER_H_
