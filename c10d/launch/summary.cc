#include "tandem/c10d/launch/summary.h"

#include <algorithm>
#include <bit>
#include <string_view>
#include <vector>

#include "absl/strings/str_cat.h"
#include "absl/strings/str_format.h"
#include "absl/strings/str_split.h"

namespace tandem::c10d::launcher {
namespace {

constexpr size_t kSummaryLines = 10;
constexpr size_t kMaxSummaryLineBytes = 400;

// Returns the length of the printable UTF-8 character with which `text` starts,
// or 0 if there is none.
size_t PrintableLength(std::string_view text) {
  const auto byte = [text](size_t i) {
    return static_cast<unsigned char>(i < text.size() ? text[i] : 0);
  };
  if (byte(0) == '\t' || (byte(0) >= ' ' && byte(0) <= '~')) return 1;
  const size_t length = std::countl_one(byte(0));
  if (length < 2 || length > 4) return 0;
  unsigned code = byte(0) & (0x7F >> length);
  for (size_t i = 1; i < length; ++i) {
    if (std::countl_one(byte(i)) != 1) return 0;
    code = (code << 6) | (byte(i) & 0x3F);
  }
  // The code points from 0x80 to 0x9F are control characters too.
  const unsigned least = length == 2 ? 0xA0 : length == 3 ? 0x800 : 0x10000;
  const bool is_surrogate = code >= 0xD800 && code <= 0xDFFF;
  return code >= least && code <= 0x10FFFF && !is_surrogate ? length : 0;
}

std::string EscapeLine(std::string_view line) {
  std::string text;
  while (!line.empty() && text.size() < kMaxSummaryLineBytes) {
    const size_t length = PrintableLength(line);
    if (length > 0) {
      text.append(line.substr(0, length));
    } else {
      absl::StrAppendFormat(&text, "\\x%02x",
                            static_cast<unsigned char>(line[0]));
    }
    line.remove_prefix(std::max<size_t>(length, 1));
  }
  return line.empty() ? text : text + "...";
}

}  // namespace

std::string LastLines(const std::string& output) {
  std::vector<std::string> lines;
  for (const auto& line : absl::StrSplit(output, '\n')) {
    const std::vector<std::string> states =
        absl::StrSplit(line, '\r', absl::SkipEmpty());
    if (!states.empty()) lines.push_back(states.back());
  }
  std::string text;
  for (size_t i = lines.size() - std::min(lines.size(), kSummaryLines);
       i < lines.size(); ++i) {
    absl::StrAppend(&text, EscapeLine(lines[i]), "\n");
  }
  return text;
}

std::string Summarize(const LaunchRecord& record,
                      const std::set<std::string>& suspects,
                      bool show_replaced) {
  if (!record.first_failure) return "";
  const Failure& first = *record.first_failure;
  std::string text = absl::StrCat("first failure: ", first.description, "\n");
  if (!first.last_lines.empty()) text += "its last lines:\n";
  for (const auto& line :
       absl::StrSplit(first.last_lines, '\n', absl::SkipEmpty())) {
    absl::StrAppend(&text, "  | ", line, "\n");
  }
  int replaced = 0;
  for (const Node& node : record.nodes) {
    replaced += node.replaced;
    if (first.whole_node && first.node_id == node.id) continue;
    if (node.state == NodeState::kLost || suspects.contains(node.id)) {
      absl::StrAppend(&text, DescribeNode(node),
                      " stopped sending heartbeats\n");
    } else if (node.state == NodeState::kInterrupted && record.node_count > 1) {
      absl::StrAppend(&text, DescribeNode(node),
                      " was interrupted by a signal\n");
    }
  }
  if (replaced > 0 || show_replaced) {
    absl::StrAppend(&text, "ranks replaced: ", replaced, "\n");
  }
  return text;
}

}  // namespace tandem::c10d::launcher
