#include "tandem/autograd/ddp/elastic/state_transfer.h"

#include <algorithm>
#include <utility>

#include "absl/strings/str_join.h"
#include "absl/strings/str_split.h"
#include "tandem/autograd/ddp/reducer/metadata_collectives.h"
#include "tandem/core/status.h"

namespace tandem::autograd::ddp {

absl::StatusOr<std::vector<int64_t>> GatherNumbers(
    const c10d::ProcessGroup& group, int64_t number) {
  TANDEM_ASSIGN_OR_RETURN(const MetadataCollectives metadata,
                          MetadataCollectives::Create(group));
  std::vector<int64_t> numbers(group.size());
  numbers[group.rank()] = number;
  return metadata.AllReduceAndWait(std::move(numbers), ReduceOp::kSum);
}

absl::StatusOr<std::map<std::string, std::string>> BroadcastMetadata(
    const c10d::ProcessGroup& group,
    const std::map<std::string, std::string>& metadata, int root) {
  TANDEM_ASSIGN_OR_RETURN(const std::vector<int64_t> counts,
                          GatherNumbers(group, std::ssize(metadata)));
  std::vector<std::pair<std::string, std::string>> entries(metadata.begin(),
                                                           metadata.end());
  entries.resize(counts[root]);
  for (auto& [key, value] : entries) {
    TANDEM_ASSIGN_OR_RETURN(key, BroadcastText(group, key, root));
    TANDEM_ASSIGN_OR_RETURN(value, BroadcastText(group, value, root));
  }
  return std::map(entries.begin(), entries.end());
}

absl::Status CheckSameAsRankZero(const c10d::ProcessGroup& group,
                                 const std::vector<std::string>& lines) {
  const std::string text = absl::StrJoin(lines, "\n");
  TANDEM_ASSIGN_OR_RETURN(const std::string expected_text,
                          BroadcastText(group, text, 0));
  if (text == expected_text) return absl::OkStatus();
  const std::vector<std::string> expected = absl::StrSplit(expected_text, '\n');
  const auto [own, theirs] = std::ranges::mismatch(lines, expected);
  return FailedPrecondition(
      "rank %d differs from rank 0: it has %s, where rank 0 has %s",
      group.rank(), own == lines.end() ? "nothing more" : *own,
      theirs == expected.end() ? "nothing more" : *theirs);
}

absl::Status CopyFromSources(const c10d::ProcessGroup& group,
                             absl::Span<const int> sources,
                             absl::Span<const Tensor> tensors) {
  std::vector<Future<>> copies;
  // A broadcast is fastest, but a failed one leaves the tensors of all ranks
  // but its root unspecified. With several sources, each receiver therefore
  // gets the tensors from one of them, and the sources share the work.
  if (sources.size() == 1) {
    for (const Tensor& tensor : tensors) {
      copies.push_back(group.Broadcast(tensor, sources[0]));
    }
  } else {
    size_t receivers = 0;
    for (int rank = 0; rank < group.size(); ++rank) {
      if (std::ranges::binary_search(sources, rank)) continue;
      const int source = sources[receivers++ % sources.size()];
      for (const Tensor& tensor : tensors) {
        if (group.rank() == source) copies.push_back(group.Send(tensor, rank));
        if (group.rank() == rank) copies.push_back(group.Recv(tensor, source));
      }
    }
  }
  // After an error too, nothing may still be writing the tensors on return.
  absl::Status status;
  for (const Future<>& copy : copies) status.Update(copy.Wait());
  return status;
}

}  // namespace tandem::autograd::ddp
