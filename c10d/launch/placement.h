// The variables through which a launcher tells each process what it is.

#ifndef TANDEM_C10D_LAUNCH_PLACEMENT_H_
#define TANDEM_C10D_LAUNCH_PLACEMENT_H_

#include <map>
#include <optional>
#include <string>

#include "absl/status/statusor.h"

namespace tandem::c10d {

// A group has at most this many ranks.
inline constexpr int kMaxRanks = 32768;

struct Placement {
  int rank;
  int size;
};

struct StoreAddress {
  std::string host;
  int port;
  bool hosted_by_launcher;  // Otherwise rank 0 hosts it.
};

// Reads the variables of torchrun, Open MPI, MPICH or Slurm: the first of these
// that set any, since launchers nest in that order.
absl::StatusOr<Placement> PlacementFromEnvironment();

// That, unless both are given.
absl::StatusOr<Placement> ChoosePlacement(std::optional<int> rank,
                                          std::optional<int> size);

absl::StatusOr<StoreAddress> StoreAddressFromEnvironment();

// What a launcher sets for one of the ranks that it starts on a single host.
// They are torchrun's variables, so PyTorch programs understand them too.
std::map<std::string, std::string> EnvironmentFor(Placement placement,
                                                  const StoreAddress& store);

}  // namespace tandem::c10d

#endif  // TANDEM_C10D_LAUNCH_PLACEMENT_H_
