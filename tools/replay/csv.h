#ifndef TANDEM_TOOLS_REPLAY_CSV_H_
#define TANDEM_TOOLS_REPLAY_CSV_H_

#include <cstddef>
#include <string>
#include <string_view>
#include <vector>

#include "absl/status/statusor.h"

namespace tandem::replay {

// Undoes what editors do to text: a byte-order mark, UTF-16, and line ends
// other than "\n". Text from UTF-16 becomes UTF-8, or "?" for each half of a
// surrogate.
std::string NormalizeText(std::string content);

// Splits text into rows of fields. Fields may be quoted, and lose the white
// space around them.
class CsvReader {
 public:
  // `text` must outlive this.
  CsvReader(std::string_view text, char separator)
      : rest_(text), separator_(separator) {}

  bool at_end() const { return rest_.empty(); }

  // Where the next row starts, from 1.
  size_t line() const { return line_; }

  absl::StatusOr<std::vector<std::string>> ReadRow();

 private:
  std::string_view rest_;
  const char separator_;
  size_t line_ = 1;
};

}  // namespace tandem::replay

#endif  // TANDEM_TOOLS_REPLAY_CSV_H_
