// Implements placement.h and c10d/launcher_environment.h.

#include "tandem/c10d/launch/placement.h"

#include <algorithm>
#include <array>
#include <cstdlib>
#include <vector>

#include "absl/strings/ascii.h"
#include "absl/strings/escaping.h"
#include "absl/strings/numbers.h"
#include "absl/strings/str_join.h"
#include "tandem/c10d/launcher_environment.h"
#include "tandem/core/os/host.h"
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

// Returns a phrase such as `RANK is "3"` or `RANK is not set`.
std::string DescribeVariable(const char* name) {
  if (std::getenv(name) == nullptr) {
    return absl::StrFormat("%s is not set", name);
  }
  const std::string value = ReadVariable(name);
  return value.empty()
             ? absl::StrFormat("%s is empty", name)
             : absl::StrFormat("%s is \"%s\"", name, absl::CHexEscape(value));
}

// Returns whether `launcher` has set a variable that shows a launch.
bool HasSetEither(const Launcher& launcher) {
  return std::getenv(launcher.size) != nullptr ||
         (launcher.rank_proves_launch && std::getenv(launcher.rank) != nullptr);
}

// Returns the first launcher that has given both a rank and a size. If none
// has, the error names the incomplete pairs.
absl::StatusOr<Launcher> FindLauncher() {
  std::vector<std::string> incomplete;
  for (const Launcher& launcher : kLaunchers) {
    if (!ReadVariable(launcher.rank).empty() &&
        !ReadVariable(launcher.size).empty()) {
      return launcher;
    }
    if (HasSetEither(launcher)) {
      incomplete.push_back(DescribeVariable(launcher.rank) + " and " +
                           DescribeVariable(launcher.size));
    }
  }
  return InvalidArgument(
      "%s: start this program with a launcher, or give the rank and size in "
      "InitOptions",
      incomplete.empty() ? "RANK and WORLD_SIZE are not set"
                         : absl::StrJoin(incomplete, "; "));
}

// Returns ReadVariable(name), or an error if that is empty.
absl::StatusOr<std::string> ReadText(const char* name) {
  std::string value = ReadVariable(name);
  if (!value.empty()) return value;
  return InvalidArgument("the environment variable %s", DescribeVariable(name));
}

// Returns the environment variable `name` as a normalised host.
absl::StatusOr<std::string> ReadHost(const char* name) {
  absl::StatusOr<std::string> host = NormalizeHost(ReadVariable(name));
  TANDEM_RETURN_IF_ERROR(Annotate(host.status(), name));
  return host;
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

std::string ReadVariable(const char* name) {
  const char* value = std::getenv(name);
  return value == nullptr ? "" : std::string(absl::StripAsciiWhitespace(value));
}

bool StartedByLauncher() {
  return std::ranges::any_of(kLaunchers, HasSetEither);
}

bool LauncherReplacesRanks() { return ReadVariable(kReplacesVariable) == "1"; }

absl::StatusOr<Placement> PlacementFromEnvironment() {
  TANDEM_ASSIGN_OR_RETURN(const Launcher launcher, FindLauncher());
  TANDEM_ASSIGN_OR_RETURN(const int size,
                          ReadNumber(launcher.size, 1, kMaxRanks));
  const absl::StatusOr<int> rank = ReadNumber(launcher.rank, 0, size - 1);
  if (!rank.ok()) {
    return InvalidArgument("%s (%s is %d)", rank.status().message(),
                           launcher.size, size);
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
  TANDEM_ASSIGN_OR_RETURN(address.host, ReadHost("MASTER_ADDR"));
  TANDEM_ASSIGN_OR_RETURN(address.port, ReadNumber("MASTER_PORT", 1, 65535));
  address.hosted_by_launcher = ReadVariable(kAgentStore) == "True";
  if (!address.hosted_by_launcher &&
      !ReadVariable(kStoreListenAddress).empty()) {
    TANDEM_ASSIGN_OR_RETURN(address.listen_host, ReadHost(kStoreListenAddress));
  }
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
