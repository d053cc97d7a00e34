// Implements c10d/operation.h.

#include "tandem/c10d/operation.h"

#include <utility>

#include "absl/strings/str_join.h"
#include "tandem/core/status.h"

namespace tandem::c10d {
namespace {

// Returns the part of `whole` that belongs to `rank`. `ends` has the offset at
// which each part ends, or is empty if the parts are equal.
Bytes PartOf(Bytes whole, absl::Span<const size_t> ends, int rank, int ranks) {
  if (whole.empty()) return {};
  if (ends.empty()) {
    const size_t part = whole.size() / ranks;
    return whole.subspan(rank * part, part);
  }
  const size_t begin = rank == 0 ? 0 : ends[rank - 1];
  return whole.subspan(begin, ends[rank] - begin);
}

// Returns the element counts of the parts that end at `ends`, as in "[3, 0,
// 5]". A long list is cut short.
std::string DescribeCounts(absl::Span<const size_t> ends, DType dtype) {
  constexpr size_t kShown = 32;
  std::vector<size_t> counts;
  size_t begin = 0;
  for (const size_t end : ends.subspan(0, kShown)) {
    counts.push_back((end - std::exchange(begin, end)) / SizeOf(dtype));
  }
  return absl::StrFormat("[%s%s]", absl::StrJoin(counts, ", "),
                         ends.size() > kShown ? ", ..." : "");
}

}  // namespace

absl::Status Transfer::CheckFit(int sender, DType sent_type, size_t sent_bytes,
                                int receiver, DType awaited_type,
                                size_t awaited_bytes) {
  if (sent_type == awaited_type && sent_bytes == awaited_bytes) {
    return absl::OkStatus();
  }
  return Blame(FailedPrecondition("ranks disagree on a message: rank %d sends "
                                  "%d %s; rank %d receives %d "
                                  "%s",
                                  sender, sent_bytes / SizeOf(sent_type),
                                  NameOf(sent_type), receiver,
                                  awaited_bytes / SizeOf(awaited_type),
                                  NameOf(awaited_type)),
               {sender, receiver});
}

Bytes Operation::To(int peer) const {
  switch (kind()) {
    case OpKind::kBroadcast:
      return peer == rank ? Bytes() : input;
    case OpKind::kReduce:
    case OpKind::kGather:
      return peer == signature.root ? input : Bytes();
    case OpKind::kScatter:
    case OpKind::kReduceScatter:
    case OpKind::kAllToAll:
      return PartOf(input, input_ends, peer, ranks);
    default:
      return input;
  }
}

Bytes Operation::From(int peer) const {
  switch (kind()) {
    case OpKind::kBroadcast:
    case OpKind::kScatter:
      return peer == signature.root ? output : Bytes();
    case OpKind::kAllGather:
    case OpKind::kGather:
    case OpKind::kAllToAll:
      return PartOf(output, output_ends, peer, ranks);
    default:
      return output;
  }
}

std::string Operation::Describe() const {
  std::string text = signature.Describe();
  if (kind() == OpKind::kSend || kind() == OpKind::kRecv) {
    const Transfer& only = transfers[0];
    absl::StrAppendFormat(
        &text, " (%d %s %s %s, tag %d)", only.bytes.size() / SizeOf(only.dtype),
        NameOf(only.dtype), only.sends ? "to" : "from",
        only.peer == kAnyRank ? "any rank" : DescribeRanks({only.peer}),
        only.tag);
  }
  if (!input_ends.empty()) {
    text += ", sending " + DescribeCounts(input_ends, signature.dtype());
  }
  if (!output_ends.empty()) {
    text += ", receiving " + DescribeCounts(output_ends, signature.dtype());
  }
  return text;
}

absl::Status Operation::BlameAwaitedPeers(
    absl::Span<const Member> members) const {
  std::vector<absl::Status> faults;
  for (const Transfer& transfer : transfers) {
    if (transfer.done) continue;
    faults.push_back(
        transfer.peer == kAnyRank
            ? DeadlineExceeded("no rank has sent tag %d", transfer.tag)
            : Blame(DeadlineExceeded("%s has not %s tag %d",
                                     members[transfer.peer].Describe(),
                                     transfer.sends ? "received" : "sent",
                                     transfer.tag),
                    {transfer.peer}));
  }
  if (!faults.empty()) return JoinFaults(faults);
  return DeadlineExceeded(
      "its peers have issued their part, but a stream or the network does not "
      "move");
}

}  // namespace tandem::c10d
