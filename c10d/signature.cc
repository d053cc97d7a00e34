#include "tandem/c10d/signature.h"

#include <algorithm>
#include <array>
#include <utility>
#include <vector>

#include "absl/strings/str_join.h"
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
     [](const Signature& s) { return std::to_string(s.count); }},
    {"root", [](const Signature& s) { return std::to_string(s.root); }},
    {"reduction",
     [](const Signature& s) { return std::string(NameOf(s.op())); }},
}};

}  // namespace

std::string_view NameOf(Collective kind) {
  switch (kind) {
    case Collective::kBarrier:
      return "Barrier";
    case Collective::kBroadcast:
      return "Broadcast";
    case Collective::kAllReduce:
      return "AllReduce";
    case Collective::kRefused:
      return "a refused call";
  }
  return "invalid";
}

std::string Signature::Describe() const {
  std::string text = absl::StrFormat("%s #%d", NameOf(kind), sequence);
  if (kind == Collective::kAllReduce) {
    absl::StrAppendFormat(&text, " (%s of %d %s)", NameOf(op()), count,
                          NameOf(dtype()));
  } else if (kind == Collective::kBroadcast) {
    absl::StrAppendFormat(&text, " (%d %s from rank %d)", count,
                          NameOf(dtype()), root);
  }
  return text;
}

absl::Status CheckAgreement(absl::Span<const Signature> by_rank) {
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
    return FailedPrecondition("ranks disagree on the %s: %s", field.name,
                              absl::StrJoin(camps, "; ", describe));
  }
  return absl::OkStatus();
}

std::string DescribeRanks(absl::Span<const int> ranks) {
  std::vector<std::string> runs;
  for (size_t first = 0, last = 0; first < ranks.size(); first = ++last) {
    while (last + 1 < ranks.size() && ranks[last + 1] == ranks[last] + 1) {
      ++last;
    }
    runs.push_back(first == last
                       ? std::to_string(ranks[first])
                       : absl::StrFormat("%d-%d", ranks[first], ranks[last]));
  }
  return absl::StrFormat("%s %s", ranks.size() == 1 ? "rank" : "ranks",
                         absl::StrJoin(runs, ", "));
}

}  // namespace tandem::c10d
