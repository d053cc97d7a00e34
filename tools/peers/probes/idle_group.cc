// One rank of `tools/compare idle`. It prints the percentage of a core that its
// process uses while its group has nothing to do. Run it under //tools/launch;
// TANDEM_BACKEND chooses the backend.

#include <ctime>

#include "absl/flags/flag.h"
#include "absl/strings/str_format.h"
#include "absl/time/clock.h"
#include "tandem/c10d/c10d.h"
#include "tandem/core/program.h"

ABSL_FLAG(bool, waiting, false,
          "The other ranks wait in a barrier for rank 0, instead of sleeping.");

namespace {

// Long enough to include several turns of the tcp backend's 2 s timer.
constexpr absl::Duration kSpan = absl::Seconds(6);

absl::Status MeasureLoad(const tandem::CommandLine& /*line*/) {
  TANDEM_ASSIGN_OR_RETURN(const auto group, tandem::c10d::InitProcessGroup());
  TANDEM_RETURN_IF_ERROR(group.Barrier().Wait());
  // Threads still spin for a moment after an operation.
  absl::SleepFor(absl::Milliseconds(50));

  const absl::Time start = absl::Now();
  const std::clock_t start_ticks = std::clock();
  if (group.rank() == 0 || !absl::GetFlag(FLAGS_waiting)) absl::SleepFor(kSpan);
  if (absl::GetFlag(FLAGS_waiting)) {
    TANDEM_RETURN_IF_ERROR(group.Barrier().Wait());
  }
  const double used =
      static_cast<double>(std::clock() - start_ticks) / CLOCKS_PER_SEC;
  absl::PrintF("percent of a core: %f\n",
               100 * used / absl::ToDoubleSeconds(absl::Now() - start));

  TANDEM_RETURN_IF_ERROR(group.Barrier().Wait());
  return group.Close();
}

}  // namespace

int main(int argc, char** argv) {
  return tandem::RunProgram(
      argc, argv,
      {.usage = "Prints the load of an idle rank, for tools/compare."},
      MeasureLoad);
}
