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

// The index of a column that the header does not have.
constexpr size_t kAbsent = SIZE_MAX;

// The index of each known column in a row.
struct Columns {
  size_t op = kAbsent;
  size_t id = kAbsent;
  size_t bytes = kAbsent;
  size_t stream = kAbsent;  // Optional.
  size_t count = 0;         // The number of fields in the header, known or not.
};

// Returns the first 40 bytes of `text`, escaped and quoted for an error
// message.
std::string Quote(const std::string& text) {
  return absl::StrFormat("\"%s\"", absl::Utf8SafeCEscape(text.substr(0, 40)));
}

// Returns the columns that `fields` name, in any letter case, or nullopt if a
// required one is missing and the row is thus not the header. Fails if a known
// column appears twice.
absl::StatusOr<std::optional<Columns>> ParseHeader(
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

// Parses a size. Spreadsheets write 4096 as "4096.0", "4096,00" or "4.096E+03",
// and all of those are accepted. Nothing is guessed: "4.000" is refused because
// it could be four thousand, and "4.1E+03" because it has lost digits.
absl::StatusOr<size_t> ParseBytes(const std::string& text) {
  const std::pair<std::string, std::string> number =
      absl::StrSplit(text, absl::MaxSplits(absl::ByAnyChar("eE"), 1));
  const std::pair<std::string, std::string> digits =
      absl::StrSplit(number.first, absl::MaxSplits(absl::ByAnyChar(".,"), 1));
  const std::string& decimals = digits.second;
  // The exponent: how many of the decimals belong before the point.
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

// Builds a ParsedTrace row by row. It checks each row against the blocks that
// are live, and gives blocks and streams their indices.
class TraceBuilder {
 public:
  explicit TraceBuilder(const Columns& columns) : columns_(columns) {}

  // Adds the step for one row, or skips the row if it is blank.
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

  ParsedTrace Finish() && { return std::move(trace_); }

 private:
  // What last happened to an id. An id may be allocated again once it is freed.
  struct IdState {
    size_t block = 0;
    size_t line = 0;  // Of its latest allocation or free; 0 if there was none.
    bool live = false;
  };

  // Adds an allocation. Fails if `size` is invalid or `id` is still live.
  absl::Status Allocate(const std::string& id, const std::string& size,
                        const std::string& stream, size_t line) {
    TANDEM_ASSIGN_OR_RETURN(const size_t bytes, ParseBytes(size));
    IdState& state = ids_[id];
    if (state.live) {
      return InvalidArgument(
          "id %s is allocated again, and is still live from line %d", Quote(id),
          state.line);
    }
    state = {trace_.blocks++, line, /*live=*/true};
    const size_t stream_index =
        streams_.try_emplace(stream, streams_.size()).first->second;
    trace_.streams = streams_.size();
    trace_.steps.push_back(
        {line, /*is_free=*/false, state.block, bytes, stream_index});
    return absl::OkStatus();
  }

  // Adds a free. Fails unless `id` is live.
  absl::Status Free(const std::string& id, size_t line) {
    IdState& state = ids_[id];
    if (state.line == 0) {
      return InvalidArgument("id %s is freed, and was never allocated",
                             Quote(id));
    }
    if (!state.live) {
      return InvalidArgument("double free: id %s was already freed on line %d",
                             Quote(id), state.line);
    }
    state = {state.block, line, /*live=*/false};
    trace_.steps.push_back({line, /*is_free=*/true, state.block});
    return absl::OkStatus();
  }

  const Columns columns_;
  absl::flat_hash_map<std::string, IdState> ids_;
  absl::flat_hash_map<std::string, size_t> streams_;  // Indices by name.
  ParsedTrace trace_;
};

// Prefixes `error` with a line number.
absl::Status AtLine(const absl::Status& error, size_t line) {
  return Annotate(error, absl::StrFormat("line %d", line));
}

// Parses all the rows that follow the header.
absl::StatusOr<ParsedTrace> ParseRows(CsvReader& reader,
                                      const Columns& columns) {
  TraceBuilder builder(columns);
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

absl::StatusOr<ParsedTrace> ParseTrace(std::string content) {
  // A pickle starts with the byte 0x80 and the number of its protocol.
  if (content.size() >= 2 && content[0] == '\x80' && content[1] >= 2 &&
      content[1] <= 5) {
    return InvalidArgument(
        "this is a pickle, not CSV; convert a PyTorch snapshot with "
        "tools/replay/snapshot_to_csv.py");
  }
  // Title lines may precede the header, and the separator is unknown. So try
  // each separator on the first lines, until one of them parses as the header.
  constexpr size_t kMaxHeaderLine = 100;
  const std::string text = NormalizeText(std::move(content));
  for (const char separator : {',', ';', '\t', '|'}) {
    CsvReader reader(text, separator);
    while (!reader.at_end() && reader.line() <= kMaxHeaderLine) {
      const size_t line = reader.line();
      const std::vector<std::string> fields =
          reader.ReadRow().value_or(std::vector<std::string>());
      const absl::StatusOr<std::optional<Columns>> columns =
          ParseHeader(fields);
      if (!columns.ok()) return AtLine(columns.status(), line);
      if (*columns) return ParseRows(reader, **columns);
      const auto is_alloc = [](const std::string& field) {
        return absl::AsciiStrToLower(field) == "alloc";
      };
      if (std::any_of(fields.begin(), fields.end(), is_alloc)) {
        break;  // The data has begun, so no header can follow.
      }
    }
  }
  return InvalidArgument(
      "no header with the columns op, id and bytes comes before the data, in "
      "the first %d lines",
      kMaxHeaderLine);
}

}  // namespace tandem::replay
