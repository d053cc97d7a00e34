// Turns Tandem's errors into PyTorch's exceptions.

#ifndef TANDEM_INTEGRATIONS_PYTORCH_NATIVE_BACKEND_ERRORS_H_
#define TANDEM_INTEGRATIONS_PYTORCH_NATIVE_BACKEND_ERRORS_H_

#include <c10/util/ArrayRef.h>
#include <c10/util/Exception.h>

#include <cstdint>
#include <iterator>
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
// job. `rank` is this process's rank in the error's group.
inline std::string Describe(const tandem_error* error,
                            c10::IntArrayRef global_ranks = {}, int rank = -1) {
  std::string message = tandem_error_message(error);
  if (tandem_error_code(error) == TANDEM_DEADLINE_EXCEEDED) {
    message += ". If that is only slow, pass a longer timeout to PyTorch";
  }
  const int* at_fault = nullptr;
  const size_t count = tandem_error_ranks(error, &at_fault);
  std::vector<int64_t> global;
  for (const int each : c10::ArrayRef<int>(at_fault, count)) {
    global.push_back(each < std::ssize(global_ranks) ? global_ranks[each]
                                                     : each);
  }
  if (count > 0 && !global_ranks.empty()) {
    message += c10::str(". These ranks are numbered within a subgroup; the ",
                        "global ranks at fault are ", c10::IntArrayRef(global));
  }
  // tandem.torch.lost_ranks reads this sentence, because the message is all
  // that PyTorch carries from a C++ exception to a Python one.
  if (tandem_error_is_loss(error, rank)) {
    message +=
        c10::str(". The group has lost ranks ", c10::IntArrayRef(global));
  }
  return message;
}

// Frees `error`, and throws it unless it is null.
inline void Check(tandem_error* error, c10::IntArrayRef global_ranks = {},
                  int rank = -1) {
  const Owned<tandem_error> owner(error);
  if (owner) Fail(Describe(error, global_ranks, rank));
}

}  // namespace tandem::pytorch

#endif  // TANDEM_INTEGRATIONS_PYTORCH_NATIVE_BACKEND_ERRORS_H_
