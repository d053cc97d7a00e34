#include "tandem/tools/replay/trace_reader.h"

#include <algorithm>
#include <array>
#include <optional>
#include <utility>

#include "absl/container/flat_hash_map.h"
#include "absl/strings/ascii.h"
#include "absl/strings/escaping.h"
#include "absl/strings/numbers.h"
#include "absl/strings/str_split.h"
#include "tandem/core/status.h"
#include "tandem/tools/replay/csv.h"

namespace tandem::replay {
namespace {

constexpr size_t kAbsent = SIZE_MAX;

struct Columns {
  size_t op = kAbsent;
  size_t id = kAbsent;
  size_t bytes = kAbsent;
  size_t stream = kAbsent;  // Optional.
  size_t count = 0;
};

std::string Quote(const std::string& text) {
  return absl::StrFormat("\"%s\"", absl::Utf8SafeCEscape(text.substr(0, 40)));
}

// Nothing if `fields` are not the header.
absl::StatusOr<std::optional<Columns>> AsHeader(
    const std::vector<std::string>& fields) {
  Columns columns = {.count = fields.size()};
  const std::array<std::pair<const char*, size_t*>, 4> names = {
      {{"op", &columns.op},
       {"id", &columns.id},
       {"bytes", &columns.bytes},
       {"stream", &columns.stream}}};
  for (size_t index = 0; index < fields.size(); ++index) {
    for (const auto& [name, column] : names) {
      if (absl::AsciiStrToLower(fields[index]) == name &&
          std::exchange(*column, index) != kAbsent) {
        return InvalidArgument("two columns are called \"%s\"", name);
      }
    }
  }
  if (columns.op == kAbsent || columns.id == kAbsent ||
      columns.bytes == kAbsent) {
    return std::nullopt;
  }
  return columns;
}

// Spreadsheets write 4096 as "4096.0", "4096,00" or "4.096E+03". Nothing is
// guessed: "4.000" could be four thousand, and "4.1E+03" has lost digits.
absl::StatusOr<size_t> ParseBytes(const std::string& text) {
  const std::pair<std::string, std::string> number =
      absl::StrSplit(text, absl::MaxSplits(absl::ByAnyChar("eE"), 1));
  const std::pair<std::string, std::string> digits =
      absl::StrSplit(number.first, absl::MaxSplits(absl::ByAnyChar(".,"), 1));
  const std::string& decimals = digits.second;
  size_t shift = 0;
  const bool exact =
      number.first == text
          ? decimals.size() < 3
          : absl::SimpleAtoi(number.second, &shift) && shift <= decimals.size();
  size_t bytes = 0;
  if (exact && decimals.find_first_not_of('0', shift) == std::string::npos &&
      absl::SimpleAtoi(digits.first + decimals.substr(0, shift), &bytes)) {
    return bytes;
  }
  return InvalidArgument(
      "the size %s is not an exact whole number below 2^64; write plain digits",
      Quote(text));
}

// Checks rows against the blocks that are live, and numbers blocks and streams.
class ScriptBuilder {
 public:
  explicit ScriptBuilder(const Columns& columns) : columns_(columns) {}

  absl::Status Add(std::vector<std::string> fields, size_t line) {
    const auto is_blank = [](const std::string& field) {
      return field.empty();
    };
    if (std::all_of(fields.begin(), fields.end(), is_blank)) {
      return absl::OkStatus();
    }
    if (fields.size() > columns_.count &&
        !std::all_of(fields.begin() + columns_.count, fields.end(), is_blank)) {
      return InvalidArgument("it has %d fields, and the header %d",
                             fields.size(), columns_.count);
    }
    fields.resize(columns_.count);
    const std::string op = absl::AsciiStrToLower(fields[columns_.op]);
    if (op != "alloc" && op != "free") {
      return InvalidArgument("the op is %s, not alloc or free",
                             Quote(fields[columns_.op]));
    }
    const std::string& id = fields[columns_.id];
    if (id.empty()) return InvalidArgument("the id is empty");
    if (op == "free") return Free(id, line);
    return Allocate(id, fields[columns_.bytes],
                    columns_.stream == kAbsent ? "" : fields[columns_.stream],
                    line);
  }

  Script Finish() && { return std::move(script_); }

 private:
  // The latest use of an id, which may be allocated again once it is free.
  struct Use {
    size_t block = 0;
    size_t line = 0;
    bool live = false;
  };

  absl::Status Allocate(const std::string& id, const std::string& size,
                        const std::string& stream, size_t line) {
    TANDEM_ASSIGN_OR_RETURN(const size_t bytes, ParseBytes(size));
    Use& use = uses_[id];
    if (use.live) {
      return InvalidArgument(
          "id %s is allocated again, and is still live from line %d", Quote(id),
          use.line);
    }
    use = {script_.blocks++, line, /*live=*/true};
    const size_t stream_index =
        streams_.try_emplace(stream, streams_.size()).first->second;
    script_.streams = streams_.size();
    script_.steps.push_back(
        {line, /*is_free=*/false, use.block, bytes, stream_index});
    return absl::OkStatus();
  }

  absl::Status Free(const std::string& id, size_t line) {
    Use& use = uses_[id];
    if (use.line == 0) {
      return InvalidArgument("id %s is freed, and was never allocated",
                             Quote(id));
    }
    if (!use.live) {
      return InvalidArgument("double free: id %s was already freed on line %d",
                             Quote(id), use.line);
    }
    use = {use.block, line, /*live=*/false};
    script_.steps.push_back({line, /*is_free=*/true, use.block});
    return absl::OkStatus();
  }

  const Columns columns_;
  absl::flat_hash_map<std::string, Use> uses_;
  absl::flat_hash_map<std::string, size_t> streams_;
  Script script_;
};

absl::Status AtLine(const absl::Status& error, size_t line) {
  return Annotate(error, absl::StrFormat("line %d", line));
}

absl::StatusOr<Script> ParseRows(CsvReader& reader, const Columns& columns) {
  ScriptBuilder builder(columns);
  while (!reader.at_end()) {
    const size_t line = reader.line();
    absl::StatusOr<std::vector<std::string>> fields = reader.ReadRow();
    const absl::Status status =
        fields.ok() ? builder.Add(*std::move(fields), line) : fields.status();
    if (!status.ok()) return AtLine(status, line);
  }
  return std::move(builder).Finish();
}

}  // namespace

absl::StatusOr<Script> ParseTrace(std::string content) {
  // A title may come first. The separator is the one that makes a line a
  // header.
  constexpr size_t kMaxHeaderLine = 100;
  const std::string text = NormalizeText(std::move(content));
  for (const char separator : {',', ';', '\t', '|'}) {
    CsvReader reader(text, separator);
    while (!reader.at_end() && reader.line() <= kMaxHeaderLine) {
      const size_t line = reader.line();
      const std::vector<std::string> fields =
          reader.ReadRow().value_or(std::vector<std::string>());
      const absl::StatusOr<std::optional<Columns>> columns = AsHeader(fields);
      if (!columns.ok()) return AtLine(columns.status(), line);
      if (*columns) return ParseRows(reader, **columns);
      const auto is_op = [](const std::string& field) {
        return absl::AsciiStrToLower(field) == "alloc";
      };
      if (std::any_of(fields.begin(), fields.end(), is_op)) {
        break;  // Data is no title.
      }
    }
  }
  return InvalidArgument(
      "no header with the columns op, id and bytes comes before the data, in "
      "the first %d lines",
      kMaxHeaderLine);
}

}  // namespace tandem::replay
