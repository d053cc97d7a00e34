// Implements placement.h, and StartedByLauncher from
// c10d/launcher_environment.h.

#include "tandem/c10d/launch/placement.h"

#include <array>
#include <cstdlib>
#include <string_view>

#include "absl/strings/escaping.h"
#include "absl/strings/numbers.h"
#include "tandem/c10d/launcher_environment.h"
#include "tandem/core/status.h"

namespace tandem::c10d {
namespace {

// The variable through which torchrun says that it hosts the store itself.
constexpr char kAgentStore[] = "TORCHELASTIC_USE_AGENT_STORE";

// The names of the variables in which one launcher gives the rank and the size.
struct Launcher {
  const char* rank;
  const char* size;
  // Whether the rank variable alone shows that this launcher started the
  // process. Slurm also sets its own in a plain batch script, which is a single
  // process.
  bool rank_proves_launch = true;
};

// torchrun (and Tandem's own launcher), Open MPI, MPICH and Slurm, in order of
// precedence.
constexpr std::array<Launcher, 4> kLaunchers = {{
    {"RANK", "WORLD_SIZE"},
    {"OMPI_COMM_WORLD_RANK", "OMPI_COMM_WORLD_SIZE"},
    {"PMI_RANK", "PMI_SIZE"},
    {"SLURM_PROCID", "SLURM_STEP_NUM_TASKS", false},
}};

// Returns the first launcher whose variables are set, or null if there is none.
const Launcher* FindLauncher() {
  for (const Launcher& launcher : kLaunchers) {
    if (std::getenv(launcher.size) != nullptr ||
        (launcher.rank_proves_launch &&
         std::getenv(launcher.rank) != nullptr)) {
      return &launcher;
    }
  }
  return nullptr;
}

// Returns the environment variable `name`, or an error if it is unset or empty.
absl::StatusOr<std::string> ReadText(const char* name) {
  const char* value = std::getenv(name);
  if (value == nullptr || *value == '\0') {
    return InvalidArgument("the environment variable %s is %s", name,
                           value == nullptr ? "not set" : "empty");
  }
  return value;
}

// Returns the environment variable `name` as an integer from `min` to `max`.
absl::StatusOr<int> ReadNumber(const char* name, int min, int max) {
  TANDEM_ASSIGN_OR_RETURN(const std::string text, ReadText(name));
  int number = 0;
  if (absl::SimpleAtoi(text, &number) && number >= min && number <= max) {
    return number;
  }
  return InvalidArgument(
      "the environment variable %s is \"%s\"; it must be a whole number from "
      "%d to %d",
      name, absl::CHexEscape(text), min, max);
}

}  // namespace

bool StartedByLauncher() { return FindLauncher() != nullptr; }

absl::StatusOr<Placement> PlacementFromEnvironment() {
  const Launcher* launcher = FindLauncher();
  if (launcher == nullptr) {
    return InvalidArgument(
        "RANK and WORLD_SIZE are not set: start this program with a launcher, "
        "or give the rank and size in InitOptions");
  }
  TANDEM_ASSIGN_OR_RETURN(const int size,
                          ReadNumber(launcher->size, 1, kMaxRanks));
  const absl::StatusOr<int> rank = ReadNumber(launcher->rank, 0, size - 1);
  if (!rank.ok()) {
    return InvalidArgument("%s (%s is %d)", rank.status().message(),
                           launcher->size, size);
  }
  return Placement{*rank, size};
}

absl::StatusOr<Placement> ChoosePlacement(std::optional<int> rank,
                                          std::optional<int> size) {
  if (!rank && !size) return PlacementFromEnvironment();
  if (!rank || !size) {
    return InvalidArgument(
        "the options must give both rank and size, or neither");
  }
  if (*size < 1 || *size > kMaxRanks || *rank < 0 || *rank >= *size) {
    return InvalidArgument(
        "rank %d of %d is out of range; a group has 1 to %d ranks", *rank,
        *size, kMaxRanks);
  }
  return Placement{*rank, *size};
}

absl::StatusOr<StoreAddress> StoreAddressFromEnvironment() {
  StoreAddress address;
  const absl::StatusOr<std::string> host = ReadText("MASTER_ADDR");
  if (!host.ok()) {
    return InvalidArgument(
        "%s; on one host, set MASTER_ADDR=127.0.0.1 and MASTER_PORT to a free "
        "port",
        host.status().message());
  }
  address.host = *host;
  TANDEM_ASSIGN_OR_RETURN(address.port, ReadNumber("MASTER_PORT", 1, 65535));
  address.hosted_by_launcher = ReadText(kAgentStore).value_or("") == "True";
  return address;
}

std::map<std::string, std::string> EnvironmentFor(Placement placement,
                                                  const StoreAddress& store) {
  return {
      {"RANK", std::to_string(placement.rank)},
      {"WORLD_SIZE", std::to_string(placement.size)},
      {"LOCAL_RANK", std::to_string(placement.rank)},
      {"LOCAL_WORLD_SIZE", std::to_string(placement.size)},
      {"MASTER_ADDR", store.host},
      {"MASTER_PORT", std::to_string(store.port)},
      {kAgentStore, store.hosted_by_launcher ? "True" : "False"},
  };
}

}  // namespace tandem::c10d
