// What every command-line program shares: flags, --help and the exit code.

#ifndef TANDEM_CORE_PROGRAM_H_
#define TANDEM_CORE_PROGRAM_H_

#include <string>
#include <string_view>
#include <vector>

#include "absl/functional/function_ref.h"
#include "absl/status/status.h"

namespace tandem {

struct CommandLine {
  // This program and all its arguments as given: the command to run it again.
  std::vector<std::string> command;
  // What follows "--".
  std::vector<std::string> operands;
};

struct ProgramOptions {
  // What --help prints above the flags.
  std::string_view usage;
  // Whether anything may follow "--".
  bool takes_operands = false;
};

// The body of a main(). Parses Abseil flags, answers --help, and calls `body`.
// If that fails, prints its message as one line on stderr. Returns the exit
// code.
//
// Under `bazel run` it first returns to the folder in which the user typed the
// command, so that relative paths mean what they seem to.
int RunProgram(int argc, char** argv, const ProgramOptions& options,
               absl::FunctionRef<absl::Status(const CommandLine&)> body);

}  // namespace tandem

#endif  // TANDEM_CORE_PROGRAM_H_
