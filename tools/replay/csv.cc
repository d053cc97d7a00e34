#include "tandem/tools/replay/csv.h"

#include "absl/strings/ascii.h"
#include "absl/strings/str_replace.h"
#include "tandem/core/status.h"

namespace tandem::replay {
namespace {

// Converts UTF-16 to UTF-8, with "?" for each half of a surrogate pair. A
// byte-order mark is converted like any other character.
std::string FromUtf16(std::string_view bytes, bool big_endian) {
  std::string text;
  for (size_t i = 0; i + 1 < bytes.size(); i += 2) {
    const auto byte = [&](bool second) {
      return static_cast<unsigned char>(bytes[i + (second ? 1 : 0)]);
    };
    const int unit = byte(!big_endian) << 8 | byte(big_endian);
    const auto continuation = [unit](int shift) {
      return static_cast<char>(0x80 | (unit >> shift & 0x3F));
    };
    if (unit < 0x80) {
      text += static_cast<char>(unit);
    } else if (unit < 0x800) {
      text += {static_cast<char>(0xC0 | unit >> 6), continuation(0)};
    } else if (unit < 0xD800 || unit > 0xDFFF) {
      text += {static_cast<char>(0xE0 | unit >> 12), continuation(6),
               continuation(0)};
    } else {
      text += '?';
    }
  }
  return text;
}

}  // namespace

std::string NormalizeText(std::string content) {
  // These are the byte-order marks of little-endian and big-endian UTF-16, and
  // then that of UTF-8.
  if (content.starts_with("\xFF\xFE") || content.starts_with("\xFE\xFF")) {
    content = FromUtf16(content, /*big_endian=*/content[0] == '\xFE');
  }
  if (content.starts_with("\xEF\xBB\xBF")) content.erase(0, 3);
  return absl::StrReplaceAll(content, {{"\r\n", "\n"}, {"\r", "\n"}});
}

absl::StatusOr<std::vector<std::string>> CsvReader::ReadRow() {
  std::vector<std::string> fields(1);
  bool quoted = false;
  while (!rest_.empty()) {
    const char next = rest_.front();
    rest_.remove_prefix(1);
    if (next == '\n') ++line_;
    if (next == '"' && quoted && rest_.starts_with('"')) {
      fields.back() += '"';
      rest_.remove_prefix(1);
    } else if (next == '"' &&
               (quoted || absl::StripAsciiWhitespace(fields.back()).empty())) {
      quoted = !quoted;
    } else if (quoted || (next != separator_ && next != '\n')) {
      fields.back() += next;
    } else if (next == separator_) {
      fields.emplace_back();
    } else {
      break;
    }
  }
  if (quoted) return InvalidArgument("a quotation mark is never closed");
  for (std::string& field : fields) absl::StripAsciiWhitespace(&field);
  return fields;
}

}  // namespace tandem::replay
