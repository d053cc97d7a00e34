// Reads and builds the environment variables through which a launcher tells
// each process its rank, the size of the job and the address of the store.

#ifndef TANDEM_C10D_LAUNCH_PLACEMENT_H_
#define TANDEM_C10D_LAUNCH_PLACEMENT_H_

#include <map>
#include <optional>
#include <string>

#include "absl/status/statusor.h"

namespace tandem::c10d {

// A group has at most this many ranks.
inline constexpr int kMaxRanks = 32768;

// The variable that gives StoreAddress::listen_host.
inline constexpr char kStoreListenAddress[] = "TANDEM_STORE_LISTEN_ADDRESS";

// The variable that is "1" in a process which is to join a running job, in
// place of creating the job's first group. See InitOptions::join.
inline constexpr char kJoinVariable[] = "TANDEM_JOIN";

// The variable that is "1" if the launcher starts replacements for lost ranks.
inline constexpr char kReplacesVariable[] = "TANDEM_REPLACES_RANKS";

// The variable in which a launcher names a key of the store. The process sets
// that key just before its first group is complete, and deletes it if the group
// then fails to form. The launcher thus knows which processes are members.
inline constexpr char kMemberKeyVariable[] = "TANDEM_MEMBER_KEY";

// The values of that key. Rank 0 of a group that has formed without the process
// changes the first to the second, so that the launcher can end a rank that
// hangs.
inline constexpr char kMemberIsIn[] = "1";
inline constexpr char kMemberIsOut[] = "out";

// A process's rank, and the number of ranks in its group.
struct Placement {
  int rank;
  int size;
};

// Where a job's TCP store listens, and who runs its server.
struct StoreAddress {
  std::string host;
  int port;
  bool hosted_by_launcher;  // Otherwise rank 0 hosts it.
  // Where rank 0 listens, if not on `host`. NAT or a Kubernetes Service may
  // forward `host` to it.
  std::optional<std::string> listen_host;
};

// Returns the environment variable `name` without the whitespace around it,
// which a script easily leaves there, or an empty string if it is not set.
std::string ReadVariable(const char* name);

// Reads the rank and size from the variables of torchrun, Open MPI, MPICH or
// Slurm. It uses the first of those launchers that has set both, because one
// that is earlier in the list may have been started by a later one.
absl::StatusOr<Placement> PlacementFromEnvironment();

// Validates and returns `rank` and `size` if both are given, and returns
// PlacementFromEnvironment() if neither is. Giving only one is an error.
absl::StatusOr<Placement> ChoosePlacement(std::optional<int> rank,
                                          std::optional<int> size);

// Reads the store's address from MASTER_ADDR and MASTER_PORT. The launcher
// hosts the store if TORCHELASTIC_USE_AGENT_STORE is "True". Otherwise
// TANDEM_STORE_LISTEN_ADDRESS is read too. The hosts are normalised.
absl::StatusOr<StoreAddress> StoreAddressFromEnvironment();

// Returns the variables that a launcher sets for one rank of a job on a single
// host. They are torchrun's variables, so PyTorch programs understand them too.
std::map<std::string, std::string> EnvironmentFor(Placement placement,
                                                  const StoreAddress& store);

}  // namespace tandem::c10d

#endif  // TANDEM_C10D_LAUNCH_PLACEMENT_H_
