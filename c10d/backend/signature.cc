// Implements c10d/signature.h.

#include "tandem/c10d/signature.h"

#include <algorithm>
#include <array>
#include <numeric>
#include <utility>
#include <vector>

#include "absl/strings/str_join.h"
#include "tandem/c10d/fault.h"
#include "tandem/core/status.h"

namespace tandem::c10d {
namespace {

// One field of a Signature, as an error message names it and prints its value.
struct Field {
  const char* name;
  std::string (*value)(const Signature&);
};

// The fields in the order in which CheckAgreement looks for a difference. It
// reports only the first, which usually explains those in later fields.
constexpr std::array<Field, 6> kFields = {{
    {"sequence number",
     [](const Signature& s) { return std::to_string(s.sequence); }},
    {"collective",
     [](const Signature& s) { return std::string(NameOf(s.kind)); }},
    {"element type",
     [](const Signature& s) { return std::string(NameOf(s.dtype())); }},
    {"element count",
     [](const Signature& s) {
       if (!s.is_shared()) return std::string("uneven counts");
       return s.uneven == 0
                  ? std::to_string(s.count)
                  : absl::StrFormat("uneven counts with digest %016x", s.count);
     }},
    {"root", [](const Signature& s) { return std::to_string(s.root); }},
    {"reduction",
     [](const Signature& s) { return std::string(NameOf(s.op())); }},
}};

}  // namespace

std::string_view NameOf(OpKind kind) {
  constexpr auto kNames = std::to_array<std::string_view>(
      {"Barrier", "Broadcast", "AllReduce", "Reduce", "AllGather", "Gather",
       "Scatter", "ReduceScatter", "AllToAll", "a refused call", "Send", "Recv",
       "Batch"});
  const auto index = static_cast<size_t>(kind);
  return index < kNames.size() ? kNames[index] : "invalid";
}

std::string Signature::Describe() const {
  std::string title = absl::StrFormat("%s #%d", NameOf(kind), sequence);
  if (kind == OpKind::kBarrier || kind >= OpKind::kRefused) return title;
  std::string text =
      Reduces(kind) ? absl::StrFormat("%s of ", NameOf(op())) : "";
  absl::StrAppendFormat(&text, "%s %s",
                        uneven == 0 ? std::to_string(count) : "uneven",
                        NameOf(dtype()));
  if (kind > OpKind::kReduce && uneven == 0) text += " a rank";
  if (kind == OpKind::kBroadcast || kind == OpKind::kScatter) {
    absl::StrAppendFormat(&text, " from rank %d", root);
  } else if (kind == OpKind::kReduce || kind == OpKind::kGather) {
    absl::StrAppendFormat(&text, " to rank %d", root);
  }
  return absl::StrFormat("%s (%s)", title, text);
}

absl::Status CheckAgreement(absl::Span<const Signature> by_rank) {
  // The fast path: all signatures are equal, except that the digests of an
  // uneven all-to-all differ and must add up to zero.
  uint64_t digest_sum = 0;
  bool all_equal = true;
  for (Signature signature : by_rank) {
    if (!signature.is_shared()) {
      digest_sum += std::exchange(signature.count, by_rank[0].count);
    }
    all_equal &= signature == by_rank[0];
  }
  if (all_equal && digest_sum == 0) return absl::OkStatus();

  // Find the first field that has more than one value, and blame the ranks
  // whose value has no majority.
  for (const Field& field : kFields) {
    std::vector<std::pair<std::string, std::vector<int>>> ranks_by_value;
    for (int rank = 0; rank < std::ssize(by_rank); ++rank) {
      const std::string value = field.value(by_rank[rank]);
      auto entry =
          std::find_if(ranks_by_value.begin(), ranks_by_value.end(),
                       [&](const auto& other) { return other.first == value; });
      if (entry == ranks_by_value.end()) {
        entry = ranks_by_value.insert(entry, {value, {}});
      }
      entry->second.push_back(rank);
    }
    if (ranks_by_value.size() <= 1) continue;
    const auto describe = [](std::string* out, const auto& entry) {
      absl::StrAppendFormat(out, "%s on %s", entry.first,
                            DescribeRanks(entry.second));
    };
    std::vector<int> minority;
    for (const auto& [value, ranks] : ranks_by_value) {
      if (2 * ranks.size() <= by_rank.size()) {
        minority.insert(minority.end(), ranks.begin(), ranks.end());
      }
    }
    return Blame(
        FailedPrecondition("ranks disagree on the %s: %s", field.name,
                           absl::StrJoin(ranks_by_value, "; ", describe)),
        std::move(minority));
  }

  // No field differs, so the digests of an all-to-all do not add up. They
  // cannot tell which rank is wrong.
  std::vector<int> everyone(by_rank.size());
  std::iota(everyone.begin(), everyone.end(), 0);
  return Blame(
      FailedPrecondition("ranks disagree on the counts: some rank sends "
                         "another more or less than that one receives"),
      std::move(everyone));
}

}  // namespace tandem::c10d
