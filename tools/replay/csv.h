// Reads CSV text in the forms in which editors and spreadsheets save it.

#ifndef TANDEM_TOOLS_REPLAY_CSV_H_
#define TANDEM_TOOLS_REPLAY_CSV_H_

#include <cstddef>
#include <string>
#include <string_view>
#include <vector>

#include "absl/status/statusor.h"

namespace tandem::replay {

// Returns `content` as UTF-8 with "\n" line ends and no byte-order mark. UTF-16
// is recognised by its byte-order mark; each half of a surrogate pair becomes
// "?".
std::string NormalizeText(std::string content);

// Splits text into rows of fields, and strips the white space around each
// field. A field in quotation marks may contain separators, line ends and
// doubled quotation marks.
class CsvReader {
 public:
  // `text` must have "\n" line ends, and must outlive the reader.
  CsvReader(std::string_view text, char separator)
      : rest_(text), separator_(separator) {}

  bool at_end() const { return rest_.empty(); }

  // Returns the number of the line on which the next row starts, counting from
  // 1.
  size_t line() const { return line_; }

  // Consumes the next row and returns its fields; an empty line has one empty
  // field. Fails if a quotation mark is never closed.
  absl::StatusOr<std::vector<std::string>> ReadRow();

 private:
  std::string_view rest_;  // The text that has not been read yet.
  const char separator_;
  size_t line_ = 1;
};

}  // namespace tandem::replay

#endif  // TANDEM_TOOLS_REPLAY_CSV_H_
