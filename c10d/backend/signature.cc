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

struct Field {
  const char* name;
  std::string (*value)(const Signature&);
};

// A difference in an earlier field explains those in later ones.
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
  uint64_t balance = 0;
  bool alike = true;
  for (Signature signature : by_rank) {
    if (!signature.is_shared()) {
      balance += std::exchange(signature.count, by_rank[0].count);
    }
    alike &= signature == by_rank[0];
  }
  if (alike && balance == 0) return absl::OkStatus();
  for (const Field& field : kFields) {
    std::vector<std::pair<std::string, std::vector<int>>> camps;
    for (int rank = 0; rank < std::ssize(by_rank); ++rank) {
      const std::string value = field.value(by_rank[rank]);
      auto camp = std::find_if(camps.begin(), camps.end(),
                               [&](const auto& c) { return c.first == value; });
      if (camp == camps.end()) camp = camps.insert(camp, {value, {}});
      camp->second.push_back(rank);
    }
    if (camps.size() <= 1) continue;
    const auto describe = [](std::string* out, const auto& camp) {
      absl::StrAppendFormat(out, "%s on %s", camp.first,
                            DescribeRanks(camp.second));
    };
    std::vector<int> minority;
    for (const auto& [value, ranks] : camps) {
      if (2 * ranks.size() <= by_rank.size()) {
        minority.insert(minority.end(), ranks.begin(), ranks.end());
      }
    }
    return Blame(FailedPrecondition("ranks disagree on the %s: %s", field.name,
                                    absl::StrJoin(camps, "; ", describe)),
                 std::move(minority));
  }
  std::vector<int> everyone(by_rank.size());
  std::iota(everyone.begin(), everyone.end(), 0);
  return Blame(
      FailedPrecondition("ranks disagree on the counts: some rank sends "
                         "another more or less than that one receives"),
      std::move(everyone));
}

}  // namespace tandem::c10d
