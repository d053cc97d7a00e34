// Implements RunProgram, from core/program.h.

#include "tandem/core/program.h"

#include <unistd.h>

#include <algorithm>
#include <cstdio>
#include <cstdlib>
#include <map>

#include "absl/flags/commandlineflag.h"
#include "absl/flags/parse.h"
#include "absl/flags/reflection.h"
#include "absl/flags/usage.h"
#include "absl/strings/match.h"
#include "tandem/core/errors/exit_code.h"
#include "tandem/core/os/process.h"
#include "tandem/core/status.h"

namespace tandem {
namespace {

// Prints `usage` and every flag but Abseil's own, sorted by name. Abseil's
// --help will not do: it exits with 1, and leaves out flags defined in
// libraries.
void PrintHelp(std::string_view usage) {
  std::map<std::string, const absl::CommandLineFlag*> flags;
  for (const auto& [name, flag] : absl::GetAllFlags()) {
    if (!absl::StrContains(flag->Filename(), "absl/")) {
      flags[std::string(name)] = flag;
    }
  }
  absl::PrintF("%s\n\nFlags:\n", usage);
  for (const auto& [name, flag] : flags) {
    absl::PrintF("  --%s=%s\n      %s\n", name, flag->DefaultValue(),
                 flag->Help());
  }
}

// Changes to the folder in which the user typed `bazel run`, if they did.
absl::Status ChangeToUsersFolder() {
  constexpr char kVariable[] = "BUILD_WORKING_DIRECTORY";
  const char* folder = std::getenv(kVariable);
  if (folder != nullptr && chdir(folder) != 0) return SystemError(folder);
  // Unset it so that child processes stay in the folder that they start in.
  unsetenv(kVariable);
  return absl::OkStatus();
}

// Does the work of RunProgram, apart from reporting the result.
absl::Status Run(int argc, char** argv, const ProgramOptions& options,
                 absl::FunctionRef<absl::Status(const CommandLine&)> body) {
  const auto equals = [](std::string_view text) {
    return [text](const char* word) { return word == text; };
  };
  char** const end = argv + argc;
  char** const flags_end = std::find_if(argv, end, equals("--"));
  if (std::any_of(argv, flags_end, equals("--help")) ||
      std::any_of(argv, flags_end, equals("-h"))) {
    PrintHelp(options.usage);
    return absl::OkStatus();
  }

  CommandLine line = {
      .command = {argv, end},
      .operands = {flags_end == end ? end : flags_end + 1, end}};
  TANDEM_ASSIGN_OR_RETURN(line.command[0], ThisProgram());
  absl::SetProgramUsageMessage(std::string(options.usage));
  // The first of these is the program's name.
  const std::vector<char*> positional =
      absl::ParseCommandLine(static_cast<int>(flags_end - argv), argv);
  if (positional.size() > 1 ||
      (!options.takes_operands && !line.operands.empty())) {
    return InvalidArgument(
        "unexpected argument \"%s\"; see --help",
        positional.size() > 1 ? positional[1] : line.operands[0]);
  }
  TANDEM_RETURN_IF_ERROR(ChangeToUsersFolder());
  return body(line);
}

}  // namespace

int RunProgram(int argc, char** argv, const ProgramOptions& options,
               absl::FunctionRef<absl::Status(const CommandLine&)> body) {
  // Under a launcher the output may be a pipe, and should appear as written.
  std::setvbuf(stdout, nullptr, _IOLBF, BUFSIZ);
  const absl::Status status =
      CatchExceptions([&] { return Run(argc, argv, options, body); });
  if (!status.ok()) {
    // One write, so that the messages of several ranks do not interleave.
    std::fputs(absl::StrFormat("%s: %s\n", program_invocation_short_name,
                               status.message())
                   .c_str(),
               stderr);
  }
  return ExitCodeOf(status);
}

}  // namespace tandem
