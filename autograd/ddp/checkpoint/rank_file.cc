#include "tandem/autograd/ddp/checkpoint/rank_file.h"

#include <algorithm>
#include <cstring>
#include <vector>

#include "absl/strings/numbers.h"
#include "absl/strings/str_join.h"
#include "absl/strings/str_split.h"
#include "tandem/core/safetensors.h"
#include "tandem/core/status.h"

namespace tandem::autograd::ddp {
namespace {

namespace fs = std::filesystem;
using Metadata = std::map<std::string, std::string>;

// The keys of a file's metadata. Only rank 0's file has keys with the prefixes.
constexpr char kVersionKey[] = "tandem_checkpoint_version";
constexpr char kRanksKey[] = "ranks";
constexpr char kStepKey[] = "step";
constexpr std::string_view kShapePrefix = "shape/";
constexpr std::string_view kUserPrefix = "user/";

constexpr int64_t kVersion = 1;

fs::path RankFilePath(const fs::path& folder, int rank) {
  return folder / absl::StrFormat("rank-%05d.safetensors", rank);
}

// Returns the number of elements of a tensor of `shape`, if there can be one.
absl::StatusOr<int64_t> ElementCount(absl::Span<const int64_t> shape) {
  TANDEM_ASSIGN_OR_RETURN(const Footprint footprint,
                          FootprintOf(shape, {}, DType::kUInt8));
  return footprint.bytes;
}

absl::Status CheckPart(const TensorPart& part) {
  const auto check = [&] {
    if (!part.elements.storage().is_cpu() || !part.elements.is_contiguous()) {
      return InvalidArgument("it must be contiguous and on the CPU");
    }
    TANDEM_ASSIGN_OR_RETURN(const int64_t total, ElementCount(part.shape));
    const int64_t count = part.elements.numel();
    if (part.first >= 0 && count <= total - part.first &&
        (!part.is_replicated || count == total)) {
      return absl::OkStatus();
    }
    return InvalidArgument(
        "%d elements from number %d on do not fit the shape %s", count,
        part.first, ShapeToString(part.shape));
  };
  return Annotate(check(), "tensor " + part.name);
}

// Returns the elements [begin, end) of a contiguous tensor.
Tensor RunOf(const Tensor& tensor, int64_t begin, int64_t end) {
  return *tensor.Reshape({tensor.numel()})->Slice(0, begin, end);
}

absl::StatusOr<int64_t> NumberAt(const Metadata& metadata, const char* key) {
  const auto found = metadata.find(key);
  int64_t number = 0;
  if (found != metadata.end() && absl::SimpleAtoi(found->second, &number)) {
    return number;
  }
  return DataLoss("it is not a file of a checkpoint: it has no number \"%s\"",
                  key);
}

// Where a run of a tensor's elements is stored.
struct StoredRun {
  int64_t first;
  int64_t count;
  int rank;         // Whose file has it.
  std::string key;  // Its name in that file.
};

struct StoredTensor {
  Dims shape;
  std::optional<DType> dtype;
  std::vector<StoredRun> runs;
};

// What the headers of a checkpoint's files say.
struct Index {
  CheckpointInfo info;
  int64_t ranks = 1;
  std::map<std::string, StoredTensor> tensors;
};

// Fills in `index`, except for the runs, from the metadata of rank 0's file.
absl::Status ReadCommonMetadata(const Metadata& metadata, Index& index) {
  TANDEM_ASSIGN_OR_RETURN(index.ranks, NumberAt(metadata, kRanksKey));
  TANDEM_ASSIGN_OR_RETURN(index.info.step, NumberAt(metadata, kStepKey));
  for (const auto& [key, value] : metadata) {
    if (key.starts_with(kUserPrefix)) {
      index.info.metadata[key.substr(kUserPrefix.size())] = value;
    } else if (key.starts_with(kShapePrefix)) {
      Dims& shape = index.tensors[key.substr(kShapePrefix.size())].shape;
      for (const auto extent : absl::StrSplit(value, ',', absl::SkipEmpty())) {
        if (absl::SimpleAtoi(extent, &shape.emplace_back())) continue;
        return DataLoss("its metadata \"%s\" is not a shape", key);
      }
    }
  }
  return absl::OkStatus();
}

// Adds the file of `rank` to `index`, which has those of the lower ranks.
absl::Status AddToIndex(const SafetensorsFile& file, int rank, Index& index) {
  TANDEM_ASSIGN_OR_RETURN(const int64_t version,
                          NumberAt(file.metadata(), kVersionKey));
  if (version != kVersion) {
    return Unimplemented(
        "its format is version %d, and this Tandem reads only %d", version,
        kVersion);
  }
  if (rank == 0) {
    TANDEM_RETURN_IF_ERROR(ReadCommonMetadata(file.metadata(), index));
  }
  TANDEM_ASSIGN_OR_RETURN(const int64_t ranks,
                          NumberAt(file.metadata(), kRanksKey));
  TANDEM_ASSIGN_OR_RETURN(const int64_t step,
                          NumberAt(file.metadata(), kStepKey));
  if (ranks != index.ranks || step != index.info.step) {
    return DataLoss(
        "it is from step %d on %d ranks, and rank 0's file from step %d on %d",
        step, ranks, index.info.step, index.ranks);
  }
  for (const auto& [key, entry] : file.entries()) {
    const size_t at = key.rfind('@');
    const auto tensor = index.tensors.find(key.substr(0, at));
    int64_t first = 0;
    if (at == key.npos || tensor == index.tensors.end() ||
        entry.shape.size() != 1 ||
        !absl::SimpleAtoi(key.substr(at + 1), &first)) {
      return DataLoss("%s is not a part of a tensor that rank 0 lists", key);
    }
    if (tensor->second.runs.empty()) tensor->second.dtype = entry.dtype;
    if (!entry.dtype || entry.dtype != tensor->second.dtype) {
      return DataLoss("%s differs in type from its tensor", key);
    }
    tensor->second.runs.push_back({first, entry.shape[0], rank, key});
  }
  return absl::OkStatus();
}

// Sorts the runs of `tensor`, and fails unless they hold each element once.
absl::Status CheckRuns(StoredTensor& tensor) {
  TANDEM_ASSIGN_OR_RETURN(const int64_t total, ElementCount(tensor.shape));
  std::ranges::sort(tensor.runs, {}, &StoredRun::first);
  int64_t next = 0;
  for (const StoredRun& run : tensor.runs) {
    if (run.first > next && next < total) break;
    if (run.first != next || run.count > total - next) {
      return DataLoss(
          "rank %d's part from element %d on overlaps another, or the end",
          run.rank, run.first);
    }
    next += run.count;
  }
  if (next == total) return absl::OkStatus();
  return DataLoss("no rank has its element %d", next);
}

absl::StatusOr<Index> ReadIndex(const fs::path& folder) {
  Index index;
  for (int rank = 0; rank < index.ranks; ++rank) {
    const std::string path = RankFilePath(folder, rank);
    TANDEM_ASSIGN_OR_RETURN(const auto file, SafetensorsFile::Open(path));
    TANDEM_RETURN_IF_ERROR(Annotate(AddToIndex(file, rank, index), path));
  }
  for (auto& [name, tensor] : index.tensors) {
    TANDEM_RETURN_IF_ERROR(Annotate(CheckRuns(tensor), "tensor " + name));
  }
  return index;
}

// One read of a file: elements of the run `key`, from its number `first` on.
struct RunRead {
  std::string key;
  int64_t first;
  Tensor out;
};

// Adds the reads that fill `part` to `reads`, which is by the file's rank.
absl::Status PlanReads(const Index& index, const TensorPart& part,
                       std::map<int, std::vector<RunRead>>& reads) {
  TANDEM_RETURN_IF_ERROR(CheckPart(part));
  const auto found = index.tensors.find(part.name);
  if (found == index.tensors.end()) {
    return FailedPrecondition("it has no tensor %s", part.name);
  }
  const StoredTensor& stored = found->second;
  const DType dtype = part.elements.dtype();
  if (stored.shape != part.shape || stored.dtype.value_or(dtype) != dtype) {
    return FailedPrecondition("its tensor %s is %s%s, and this job's is %s%s",
                              part.name, NameOf(stored.dtype.value_or(dtype)),
                              ShapeToString(stored.shape), NameOf(dtype),
                              ShapeToString(part.shape));
  }
  for (const StoredRun& run : stored.runs) {
    const int64_t begin = std::max(run.first, part.first);
    const int64_t end =
        std::min(run.first + run.count, part.first + part.elements.numel());
    if (begin >= end) continue;
    reads[run.rank].push_back(
        {run.key, begin - run.first,
         RunOf(part.elements, begin - part.first, end - part.first)});
  }
  return absl::OkStatus();
}

}  // namespace

absl::Status WriteRankFile(const fs::path& folder, int rank, int ranks,
                           absl::Span<const TensorPart> parts,
                           const CheckpointInfo& info) {
  Metadata metadata = {{kVersionKey, std::to_string(kVersion)},
                       {kRanksKey, std::to_string(ranks)},
                       {kStepKey, std::to_string(info.step)}};
  std::map<std::string, Tensor> runs;
  for (const TensorPart& part : parts) {
    TANDEM_RETURN_IF_ERROR(CheckPart(part));
    if (rank == 0) {
      metadata[std::string(kShapePrefix) + part.name] =
          absl::StrJoin(part.shape, ",");
    }
    const int64_t count = part.elements.numel();
    const int64_t begin = part.is_replicated ? count * rank / ranks : 0;
    const int64_t end = part.is_replicated ? count * (rank + 1) / ranks : count;
    if (begin == end) continue;
    const Tensor run = RunOf(part.elements, begin, end);
    const auto [entry, is_new] = runs.emplace(
        absl::StrFormat("%s@%d", part.name, part.first + begin), run);
    if (is_new ||
        (entry->second.nbytes() == run.nbytes() &&
         std::memcmp(entry->second.data(), run.data(), run.nbytes()) == 0)) {
      continue;
    }
    return InvalidArgument("two different tensors are called %s", part.name);
  }
  for (const auto& [key, value] : info.metadata) {
    if (rank == 0) metadata[std::string(kUserPrefix) + key] = value;
  }
  return WriteSafetensors(RankFilePath(folder, rank), runs, metadata);
}

absl::Status CheckRankFiles(const fs::path& folder) {
  return ReadIndex(folder).status();
}

absl::StatusOr<CheckpointInfo> ReadRankFiles(
    const fs::path& folder, absl::Span<const TensorPart> parts) {
  TANDEM_ASSIGN_OR_RETURN(Index index, ReadIndex(folder));
  std::map<int, std::vector<RunRead>> reads;
  for (const TensorPart& part : parts) {
    TANDEM_RETURN_IF_ERROR(PlanReads(index, part, reads));
  }
  // One file is open at a time, since there may be more than descriptors.
  for (const auto& [rank, of_file] : reads) {
    TANDEM_ASSIGN_OR_RETURN(const auto file,
                            SafetensorsFile::Open(RankFilePath(folder, rank)));
    for (const RunRead& read : of_file) {
      TANDEM_RETURN_IF_ERROR(file.ReadElements(read.key, read.first, read.out));
    }
  }
  return std::move(index.info);
}

}  // namespace tandem::autograd::ddp
