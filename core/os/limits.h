// What the process's limits allow it.

#ifndef TANDEM_CORE_OS_LIMITS_H_
#define TANDEM_CORE_OS_LIMITS_H_

#include <cstddef>
#include <string_view>

#include "absl/status/status.h"

namespace tandem {

// Checks that the process could open `needed` more file descriptors now. If
// not, returns a ResourceExhausted error that names `ulimit -n` and the value
// that would suffice. `purpose` is the subject of its message, such as "a gloo
// group of 400 ranks". Nothing is reserved, and the limit is never raised.
absl::Status CheckDescriptorsAvailable(size_t needed, std::string_view purpose);

}  // namespace tandem

#endif  // TANDEM_CORE_OS_LIMITS_H_
