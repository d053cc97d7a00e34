#ifndef TANDEM_CORE_ERRORS_EXIT_CODE_H_
#define TANDEM_CORE_ERRORS_EXIT_CODE_H_

#include <string>

#include "absl/status/status.h"
#include "absl/strings/cord.h"
#include "absl/strings/numbers.h"

namespace tandem {

inline constexpr char kExitCodePayload[] = "tandem/exit_code";

// Notes on an error the code with which a program should exit because of it.
inline absl::Status WithExitCode(absl::Status error, int code) {
  error.SetPayload(kExitCodePayload, absl::Cord(std::to_string(code)));
  return error;
}

// 0 for OK; otherwise the code noted by WithExitCode, or 1.
inline int ExitCodeOf(const absl::Status& status) {
  if (status.ok()) return 0;
  const auto payload = status.GetPayload(kExitCodePayload);
  int code = 0;
  return payload && absl::SimpleAtoi(std::string(*payload), &code) ? code : 1;
}

}  // namespace tandem

#endif  // TANDEM_CORE_ERRORS_EXIT_CODE_H_
