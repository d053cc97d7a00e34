// The files of one checkpoint, of which each rank writes one. They are
// safetensors files: docs/reference/formats.md gives their names and their
// content. Nothing here communicates.

#ifndef TANDEM_AUTOGRAD_DDP_CHECKPOINT_RANK_FILE_H_
#define TANDEM_AUTOGRAD_DDP_CHECKPOINT_RANK_FILE_H_

#include <filesystem>

#include "absl/status/statusor.h"
#include "absl/types/span.h"
#include "tandem/autograd/ddp/checkpoint_folder.h"

namespace tandem::autograd::ddp {

// Writes the file of rank `rank` among `ranks` into `folder`. It holds the
// parts that are not replicated, and an equal share of each that is.
absl::Status WriteRankFile(const std::filesystem::path& folder, int rank,
                           int ranks, absl::Span<const TensorPart> parts,
                           const CheckpointInfo& info);

// Fails unless the files in `folder` hold each element of each of their tensors
// exactly once. It reads only their headers.
absl::Status CheckRankFiles(const std::filesystem::path& folder);

// Checks the files in `folder` as CheckRankFiles does, overwrites `parts` from
// them, and returns the checkpoint's info.
absl::StatusOr<CheckpointInfo> ReadRankFiles(
    const std::filesystem::path& folder, absl::Span<const TensorPart> parts);

}  // namespace tandem::autograd::ddp

#endif  // TANDEM_AUTOGRAD_DDP_CHECKPOINT_RANK_FILE_H_
