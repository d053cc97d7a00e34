#ifndef TANDEM_CORE_OS_UNIQUE_ID_H_
#define TANDEM_CORE_OS_UNIQUE_ID_H_

#include <unistd.h>

#include <array>
#include <cstdint>
#include <random>
#include <string>

#include "absl/strings/str_format.h"

namespace tandem {

// Returns 24 random hexadecimal digits, which no other process will choose or
// can guess.
inline std::string UniqueId() {
  std::array<uint32_t, 3> words;
  // getentropy needs no descriptor, but a sandbox may forbid it.
  if (getentropy(words.data(), sizeof(words)) != 0) {
    std::random_device random("/dev/urandom");
    words = {random(), random(), random()};
  }
  return absl::StrFormat("%08x%08x%08x", words[0], words[1], words[2]);
}

}  // namespace tandem

#endif  // TANDEM_CORE_OS_UNIQUE_ID_H_
