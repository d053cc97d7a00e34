// One rank of `tools/compare creation`, for Tandem.
// tools/peers/pytorch/create_group_rank.py is its PyTorch counterpart.
//
// It prints "ready", and then reads port numbers from its standard input. For
// each one it creates a group with the store on that port, closes the group,
// and prints the time at which creation finished, in seconds of the monotonic
// clock.

#include <chrono>
#include <cstdlib>
#include <iostream>
#include <string>

#include "tandem/c10d/c10d.h"
#include "tandem/core/program.h"

int main(int argc, char** argv) {
  return tandem::RunProgram(
      argc, argv,
      {.usage =
           "Creates a group on each port that it reads, for tools/compare."},
      [](const tandem::CommandLine& /*line*/) -> absl::Status {
        std::cout << "ready" << std::endl;  // NOLINT(performance-avoid-endl)
        for (std::string port; std::cin >> port;) {
          setenv("MASTER_PORT", port.c_str(), 1);
          TANDEM_ASSIGN_OR_RETURN(const auto group,
                                  tandem::c10d::InitProcessGroup());
          const std::chrono::duration<double> now =
              std::chrono::steady_clock::now().time_since_epoch();
          TANDEM_RETURN_IF_ERROR(group.Barrier().Wait());
          TANDEM_RETURN_IF_ERROR(group.Close());
          std::cout << std::fixed << now.count() << '\n' << std::flush;
        }
        return absl::OkStatus();
      });
}
