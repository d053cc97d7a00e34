// Member, which identifies the process behind a rank, and functions that tell
// how the members of a group share hosts and cores.

#ifndef TANDEM_C10D_MEMBER_H_
#define TANDEM_C10D_MEMBER_H_

#include <cstdint>
#include <map>
#include <optional>
#include <string>
#include <string_view>
#include <vector>

#include "absl/status/status.h"
#include "absl/types/span.h"
#include "tandem/c10d/signature.h"

namespace tandem::c10d {

// The process behind one rank of a group, and where it really runs. The kernel
// and namespace ids tell that reliably; host names, in containers, do not.
//
// Virtual machines that were cloned from one snapshot have the same ids. The
// creation of a group tells them apart, and gives the members on each clone a
// `kernel_id` of their own. So compare a group's members with each other, and
// not with ThisProcess.
struct Member {
  // Returns the Member for the calling process, with the given `rank`.
  static Member ThisProcess(int rank);

  // Parses the result of Serialize. Returns nullopt if `text` is malformed.
  static std::optional<Member> Parse(std::string_view text);

  // Returns all fields as one line of text, for another process to Parse.
  std::string Serialize() const;

  // Returns whether the two members can reach each other's Unix sockets, and so
  // can share memory. This is what "on one host" means in Tandem.
  bool IsLocalTo(const Member& other) const {
    return kernel_id == other.kernel_id && network_id == other.network_id;
  }

  bool IsSameProcessAs(const Member& other) const {
    return IsLocalTo(other) && pid == other.pid;
  }

  // Returns whether this member, which must be the calling process, can see
  // that `other` has ended. It can see only local processes of the same pid
  // namespace, and returns false for the rest.
  bool SeesDead(const Member& other) const;

  // Returns whether this member can see that `other` is stopped, as by SIGSTOP
  // or a debugger. It has the same limits as SeesDead.
  bool SeesStopped(const Member& other) const;

  // Returns text such as "rank 2 (pid 4711 on node7)".
  std::string Describe() const;

  // Returns the Unavailable error that every backend reports when this member
  // has died. Like the next two errors, it blames this member's rank.
  absl::Status Died() const;

  // Returns the Unavailable error for when this member has closed the group
  // although an operation needs it.
  absl::Status ClosedTooSoon() const;

  // Returns the DeadlineExceeded error for when this member holds up an
  // operation. `how` is a phrase such as "did not arrive", and `last_seen` the
  // last collective that the member is known to have reached.
  absl::Status Absent(std::string_view how,
                      const std::optional<Signature>& last_seen) const;

  int rank = 0;
  int pid = 0;
  std::string host;          // The host's name, for messages.
  std::string kernel_id;     // The kernel's boot id, new with every boot.
  std::string network_id;    // Identifies the network namespace.
  std::string pid_space_id;  // Identifies the pid namespace.
  std::string core_mask;     // The cores that it may use, one bit each.
  // The CPU quota, in cores, of each cgroup that limits it, by the cgroup's id.
  std::map<uint64_t, double> cpu_quotas;
};

// Returns whether all of `members` are local to each other.
bool AreOnOneHost(absl::Span<const Member> members);

// Returns how many cores' time the CPU quotas of `rank` leave it, if each is
// divided evenly among the members that share it. With no quota, as outside a
// container, the result is infinite.
double QuotaShare(absl::Span<const Member> members, int rank);

// Returns the number of cores that `rank` may use, divided by the number of
// members that may use any of those cores, itself included; or QuotaShare, if
// that is less. A result below 1 means that the rank is oversubscribed.
double CoreShare(absl::Span<const Member> members, int rank);

}  // namespace tandem::c10d

#endif  // TANDEM_C10D_MEMBER_H_
