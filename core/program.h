// What every command-line program shares: flags, --help and the exit code.

#ifndef TANDEM_CORE_PROGRAM_H_
#define TANDEM_CORE_PROGRAM_H_

#include <string>
#include <string_view>
#include <vector>

#include "absl/functional/function_ref.h"
#include "absl/status/status.h"

namespace tandem {

// What RunProgram tells the program about its arguments, apart from the flags.
struct CommandLine {
  // The path of this program and all its arguments as given: the command that
  // would run it again.
  std::vector<std::string> command;
  // The arguments that follow "--".
  std::vector<std::string> operands;
};

struct ProgramOptions {
  // The text that --help prints above the list of flags.
  std::string_view usage;
  // Whether arguments may follow "--".
  bool takes_operands = false;
};

// Does the work of a main(): parses Abseil flags, answers --help, and calls
// `body`. If `body` fails, prints its message as one line on stderr. Returns
// the code for main() to return.
//
// Under `bazel run` it first changes to the folder in which the user typed the
// command, so that relative paths mean what the user expects.
int RunProgram(int argc, char** argv, const ProgramOptions& options,
               absl::FunctionRef<absl::Status(const CommandLine&)> body);

}  // namespace tandem

#endif  // TANDEM_CORE_PROGRAM_H_
