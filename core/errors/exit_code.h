// Lets an error choose the exit code of a program that fails with it.

#ifndef TANDEM_CORE_ERRORS_EXIT_CODE_H_
#define TANDEM_CORE_ERRORS_EXIT_CODE_H_

#include <string>

#include "absl/status/status.h"
#include "absl/strings/cord.h"
#include "absl/strings/numbers.h"

namespace tandem {

// The key of the Status payload that holds the exit code, in decimal.
inline constexpr char kExitCodePayload[] = "tandem/exit_code";

// Returns `error`, marked with the code with which the program should exit.
inline absl::Status WithExitCode(absl::Status error, int code) {
  error.SetPayload(kExitCodePayload, absl::Cord(std::to_string(code)));
  return error;
}

// Returns 0 for OK. For an error, returns the code given to WithExitCode, or 1
// if there was none.
inline int ExitCodeOf(const absl::Status& status) {
  if (status.ok()) return 0;
  const auto payload = status.GetPayload(kExitCodePayload);
  int code = 0;
  return payload && absl::SimpleAtoi(std::string(*payload), &code) ? code : 1;
}

}  // namespace tandem

#endif  // TANDEM_CORE_ERRORS_EXIT_CODE_H_
