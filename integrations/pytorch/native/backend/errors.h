// Turns Tandem's errors into PyTorch's exceptions.

#ifndef TANDEM_INTEGRATIONS_PYTORCH_NATIVE_BACKEND_ERRORS_H_
#define TANDEM_INTEGRATIONS_PYTORCH_NATIVE_BACKEND_ERRORS_H_

#include <c10/util/ArrayRef.h>
#include <c10/util/Exception.h>

#include <cstdint>
#include <string>
#include <vector>

#include "tandem/integrations/pytorch/native/owned.h"

namespace tandem::pytorch {

// Throws torch.distributed.DistBackendError with `message`.
[[noreturn]] inline void Fail(const std::string& message) {
  C10_THROW_ERROR(DistBackendError, "tandem: " + message);
}

// Returns the message of `error`, with advice where PyTorch has a remedy. For
// an error of a subgroup, `global_ranks` has each member's rank in the whole
// job.
inline std::string Describe(const tandem_error* error,
                            c10::IntArrayRef global_ranks = {}) {
  std::string message = tandem_error_message(error);
  if (tandem_error_code(error) == TANDEM_DEADLINE_EXCEEDED) {
    message += ". If that is only slow, pass a longer timeout to PyTorch";
  }
  const int* at_fault = nullptr;
  const size_t count = tandem_error_ranks(error, &at_fault);
  if (count > 0 && !global_ranks.empty()) {
    std::vector<int64_t> global;
    for (const int rank : c10::ArrayRef<int>(at_fault, count)) {
      global.push_back(global_ranks.at(rank));
    }
    message += c10::str(". These ranks are numbered within a subgroup; the ",
                        "global ranks at fault are ", c10::IntArrayRef(global));
  }
  return message;
}

// Frees `error`, and throws it unless it is null.
inline void Check(tandem_error* error, c10::IntArrayRef global_ranks = {}) {
  const Owned<tandem_error> owner(error);
  if (owner) Fail(Describe(error, global_ranks));
}

}  // namespace tandem::pytorch

#endif  // TANDEM_INTEGRATIONS_PYTORCH_NATIVE_BACKEND_ERRORS_H_
