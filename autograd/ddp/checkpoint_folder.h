// Checkpoints of a job's state on disk. (autograd/checkpoint.h is about another
// thing: recomputing activations.) docs/reference/formats.md has the format.

#ifndef TANDEM_AUTOGRAD_DDP_CHECKPOINT_FOLDER_H_
#define TANDEM_AUTOGRAD_DDP_CHECKPOINT_FOLDER_H_

#include <cstdint>
#include <map>
#include <memory>
#include <optional>
#include <string>
#include <utility>

#include "absl/status/status.h"
#include "absl/status/statusor.h"
#include "absl/types/span.h"
#include "tandem/autograd/ddp/tensor_part.h"  // IWYU pragma: export
#include "tandem/c10d/process_group.h"

namespace tandem::autograd::ddp {

// What a checkpoint holds besides tensors.
struct CheckpointInfo {
  int64_t step = 0;  // How many steps the job had made.

  // Anything else that the job needs in order to go on. It must be UTF-8.
  std::map<std::string, std::string> metadata;
};

// A folder that holds a job's latest checkpoints, which every rank must see at
// the same path.
//
// Each rank writes its share of a checkpoint to a file of its own. The
// checkpoint appears under its name only once all of those are on the disk, so
// a job that is killed at any moment leaves the previous checkpoint or the new
// one. Any number of ranks can restore it, sharded or not.
//
// Every rank must make the same calls. An error with the files is returned on
// all ranks, and leaves the group usable. The tensors must be contiguous and on
// the CPU.
//
// A copyable, thread-compatible handle.
class CheckpointFolder {
 public:
  // Creates the folder if it is missing, and checks that every rank can write
  // there. A checkpoint is deleted once there are `keep` later ones.
  //
  // Rank 0 locks the folder until its last handle drops. If another job has the
  // lock, this waits five seconds for it to end, and then fails.
  static absl::StatusOr<CheckpointFolder> Open(const c10d::ProcessGroup& group,
                                               const std::string& path,
                                               int keep = 2);

  // Works like Open, for a job that had the folder open in an earlier group. It
  // goes on without the lock if that is taken, since a rank 0 that was lost may
  // only be stopped or cut off, and so still have it. Each Save tries again.
  static absl::StatusOr<CheckpointFolder> Reopen(
      const c10d::ProcessGroup& group, const std::string& path, int keep = 2);

  // Writes a new checkpoint, with rank 0's metadata. Every rank must give the
  // same step and names, and together their parts must hold each element once.
  // A replicated tensor may be listed several times, for copies with equal
  // elements.
  absl::Status Save(absl::Span<const TensorPart> parts,
                    const CheckpointInfo& info) const;

  // Overwrites `parts` from the latest checkpoint, and returns its info.
  // Returns nullopt, and writes nothing, if there is no checkpoint.
  //
  // The checkpoint must have each tensor, with the same shape and type; it may
  // have others too. After an error, the parts' elements are unspecified.
  absl::StatusOr<std::optional<CheckpointInfo>> RestoreLatest(
      absl::Span<const TensorPart> parts) const;

 private:
  class State;

  static absl::StatusOr<CheckpointFolder> OpenAndLock(
      const c10d::ProcessGroup& group, const std::string& path, int keep,
      bool needs_lock);

  explicit CheckpointFolder(std::shared_ptr<const State> state)
      : state_(std::move(state)) {}

  std::shared_ptr<const State> state_;
};

}  // namespace tandem::autograd::ddp

#endif  // TANDEM_AUTOGRAD_DDP_CHECKPOINT_FOLDER_H_
