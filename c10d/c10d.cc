#include "tandem/c10d/c10d.h"

#include <cstdlib>

#include "tandem/core/status.h"

namespace tandem::c10d {

absl::StatusOr<ProcessGroup> InitProcessGroup(const InitOptions& options) {
  InitOptions complete = options;
  if (!complete.backend) {
    TANDEM_ASSIGN_OR_RETURN(complete.backend, BackendByName(""));
  }
  return ProcessGroup::Create(complete);
}

absl::StatusOr<BackendFactory> BackendByName(std::string_view name) {
  const char* variable = name.empty() ? std::getenv("TANDEM_BACKEND") : nullptr;
  if (variable != nullptr) name = variable;
  if (name.empty() || name == "shm") return ShmBackend();
  return InvalidArgument("%sthere is no backend \"%s\"; the choices are: shm",
                         variable != nullptr ? "TANDEM_BACKEND: " : "", name);
}

}  // namespace tandem::c10d
