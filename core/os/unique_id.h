#ifndef TANDEM_CORE_OS_UNIQUE_ID_H_
#define TANDEM_CORE_OS_UNIQUE_ID_H_

#include <random>
#include <string>

#include "absl/strings/str_format.h"

namespace tandem {

// Returns 24 random hexadecimal digits, which no other process will choose or
// can guess.
inline std::string UniqueId() {
  std::random_device random("/dev/urandom");
  return absl::StrFormat("%08x%08x%08x", random(), random(), random());
}

}  // namespace tandem

#endif  // TANDEM_CORE_OS_UNIQUE_ID_H_
