// Helpers for testing the C ABI with the harness and its matchers.

#ifndef TANDEM_TESTS_CAPI_C_HANDLES_H_
#define TANDEM_TESTS_CAPI_C_HANDLES_H_

#include <vector>

#include "absl/status/status.h"
#include "absl/status/statusor.h"
#include "tandem/c10d/fault.h"
#include "tandem/integrations/pytorch/native/owned.h"
#include "tandem/tandem.h"

namespace tandem::test {

using pytorch::Out;
using pytorch::Owned;

// Frees `error`, and returns its code, message and ranks as a Status.
inline absl::Status StatusOf(tandem_error* error) {
  const Owned<tandem_error> owner(error);
  const int* ranks = nullptr;
  const size_t count = tandem_error_ranks(error, &ranks);
  return c10d::Blame({static_cast<absl::StatusCode>(tandem_error_code(error)),
                      tandem_error_message(error)},
                     std::vector<int>(ranks, ranks + count));
}

// Joins the group of the job's ranks, with a timeout that only a hang reaches.
inline absl::StatusOr<Owned<tandem_group>> JoinInC(
    tandem_group_options options = {}) {
  options.struct_size = sizeof options;
  options.timeout = 60'000;
  Owned<tandem_group> group;
  absl::Status status = StatusOf(tandem_group_create(&options, Out(group)));
  if (!status.ok()) return status;
  return group;
}

}  // namespace tandem::test

#endif  // TANDEM_TESTS_CAPI_C_HANDLES_H_
