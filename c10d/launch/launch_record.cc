#include "tandem/c10d/launch/launch_record.h"

#include <algorithm>
#include <type_traits>

#include "absl/strings/escaping.h"
#include "absl/strings/numbers.h"
#include "absl/strings/str_cat.h"
#include "absl/strings/str_split.h"
#include "tandem/core/status.h"

namespace tandem::c10d::launcher {
namespace {

// A serialized record has one field on each line. The first line is this one.
constexpr char kRecordFormat[] = "tandem launch 1";

// No number in a record is larger, the number of nodes included.
constexpr int kMaxField = 1 << 20;

// Appends fields to a text. Strings are escaped, and numbers are decimal.
struct FieldWriter {
  void Field(const std::string& value) {
    absl::StrAppend(&text, absl::CEscape(value), "\n");
  }
  template <typename Number>
  void Field(Number value) {
    absl::StrAppend(&text, static_cast<int>(value), "\n");
  }

  std::string text;
};

// Reads what FieldWriter wrote. `ok` becomes false at the first bad field.
struct FieldReader {
  void Field(std::string& value) {
    if (!absl::CUnescape(TakeLine(), &value)) ok = false;
  }
  template <typename Number>
  void Field(Number& value) {
    constexpr int kMax =
        std::is_enum_v<Number> ? static_cast<int>(NodeState::kLost) : kMaxField;
    int number = 0;
    if (!absl::SimpleAtoi(TakeLine(), &number) || number < 0 || number > kMax) {
      ok = false;
    }
    value = static_cast<Number>(ok ? number : 0);
  }

  std::string TakeLine() {
    if (next < lines.size()) return lines[next++];
    ok = false;
    return "";
  }

  std::vector<std::string> lines;
  size_t next = 0;
  bool ok = true;
};

// Passes every field of `record` to a FieldWriter or a FieldReader, so that
// their order is written down once.
template <typename Codec>
void VisitFields(Codec& codec, LaunchRecord& record) {
  const auto fields = [&codec](auto&... values) { (codec.Field(values), ...); };
  size_t size = record.nodes.size();
  fields(record.generation, record.node_count, record.started, record.finishing,
         record.lost_by_store, size);
  record.nodes.resize(size);
  for (Node& node : record.nodes) {
    fields(node.id, node.host, node.ranks, node.index, node.first_rank,
           node.late, node.state, node.replaced);
  }
  for (auto* slot : {&record.first_failure, &record.fatal_failure}) {
    bool present = slot->has_value();
    fields(present);
    if (!present) continue;
    Failure& failure = *slot ? **slot : slot->emplace();
    fields(failure.node_id, failure.description, failure.exit_code,
           failure.killed, failure.whole_node, failure.last_lines);
  }
}

// Stores `reported` in `slot` if that is empty. A launcher reports only a
// failure that it found before it learned of the other, so the two happened
// together, and one by a signal also displaces an ordinary exit.
void KeepLikelierCause(std::optional<Failure>& slot,
                       const std::optional<Failure>& reported) {
  if (reported && (!slot || (reported->killed && !slot->killed))) {
    slot = reported;
  }
}

Failure NodeFailure(const Node& node, const char* what_happened) {
  return {.node_id = node.id,
          .description = absl::StrCat(DescribeNode(node), " ", what_happened),
          .killed = true,
          .whole_node = true};
}

}  // namespace

absl::StatusOr<LaunchRecord> LaunchRecord::Parse(std::string_view text) {
  FieldReader reader = {absl::StrSplit(std::string(text), '\n')};
  std::string format;
  reader.Field(format);
  LaunchRecord record;
  VisitFields(reader, record);
  if (reader.ok && format == kRecordFormat) return record;
  return DataLoss(
      "the store's record of the job is damaged, or is from another version "
      "of the launcher; start a new store");
}

std::string LaunchRecord::Serialize() const {
  FieldWriter writer;
  writer.Field(std::string(kRecordFormat));
  LaunchRecord copy = *this;
  VisitFields(writer, copy);
  return writer.text;
}

const Node* LaunchRecord::Find(std::string_view id) const {
  const auto found = std::ranges::find(nodes, id, &Node::id);
  return found == nodes.end() ? nullptr : &*found;
}

int LaunchRecord::InitialSize() const {
  int size = 0;
  for (const Node& node : nodes) size += node.late ? 0 : node.ranks;
  return size;
}

void LaunchRecord::Apply(std::string_view id, const NodeReport& report) {
  const auto node = std::ranges::find(nodes, id, &Node::id);
  if (node == nodes.end()) return;
  // A node that was taken for lost has turned out to be alive.
  if (node->state == NodeState::kLost && first_failure &&
      first_failure->whole_node && first_failure->node_id == id) {
    first_failure.reset();
  }
  node->state = report.state;
  node->replaced = report.replaced;
  finishing = finishing || report.finishing;
  KeepLikelierCause(first_failure, report.first_failure);
  KeepLikelierCause(fatal_failure, report.fatal_failure);
  if (report.state == NodeState::kInterrupted && !first_failure) {
    first_failure = NodeFailure(*node, "was interrupted by a signal");
  }
}

void LaunchRecord::MarkLost(Node& node) {
  node.state = NodeState::kLost;
  if (!first_failure) {
    first_failure = NodeFailure(node, "stopped sending heartbeats");
  }
}

std::string DescribeNode(const Node& node) {
  const std::string ranks =
      node.ranks == 1 ? absl::StrCat("rank ", node.first_rank)
                      : absl::StrCat("ranks ", node.first_rank, " to ",
                                     node.first_rank + node.ranks - 1);
  return absl::StrFormat("node %d (%s) on %s", node.index, ranks, node.host);
}

}  // namespace tandem::c10d::launcher
