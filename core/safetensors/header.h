// The JSON header of a safetensors file.

#ifndef TANDEM_CORE_SAFETENSORS_HEADER_H_
#define TANDEM_CORE_SAFETENSORS_HEADER_H_

#include <cstdint>
#include <map>
#include <string>
#include <string_view>

#include "absl/status/statusor.h"
#include "tandem/core/safetensors.h"

namespace tandem::internal {

struct SafetensorsHeader {
  // The limit of the format's own implementation.
  static constexpr uint64_t kMaxBytes = 100'000'000;

  // Parses and checks a header that `data_bytes` bytes follow.
  static absl::StatusOr<SafetensorsHeader> Parse(std::string_view text,
                                                 uint64_t data_bytes);

  // Returns the header as text, padded with spaces to a multiple of 8 bytes. It
  // reads each entry's `dtype`, and not its `type_name`.
  absl::StatusOr<std::string> Format() const;

  std::map<std::string, SafetensorsFile::Entry> entries;
  std::map<std::string, std::string> metadata;
};

// Returns `text`, which came from a file, as it may appear in an error message:
// quoted, escaped, and cut short if it is long.
std::string Quoted(std::string_view text);

}  // namespace tandem::internal

#endif  // TANDEM_CORE_SAFETENSORS_HEADER_H_
