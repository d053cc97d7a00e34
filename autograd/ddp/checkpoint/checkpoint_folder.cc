// Implements autograd/ddp/checkpoint_folder.h. Save goes like this:
//
//   1. Rank 0 makes a scratch folder, and tells the others its name.
//   2. Each rank writes its file there, and syncs it to the disk.
//   3. Once all have, rank 0 checks the files and renames the folder to
//      "checkpoint-N". That one rename commits the checkpoint.
//   4. Rank 0 deletes old checkpoints, each by first renaming it to a scratch
//      name, so that none is ever seen half deleted.
//
// Scratch folders have random names, so a rank that outlives its killed job
// cannot write into the next job's. Each Open and Save deletes those that are
// left.

#include "tandem/autograd/ddp/checkpoint_folder.h"

#include <fcntl.h>
#include <sys/file.h>
#include <unistd.h>

#include <algorithm>
#include <filesystem>
#include <vector>

#include "absl/strings/numbers.h"
#include "tandem/autograd/ddp/checkpoint/rank_file.h"
#include "tandem/autograd/ddp/reducer/metadata_collectives.h"
#include "tandem/core/os/back_off.h"
#include "tandem/core/os/fd.h"
#include "tandem/core/os/files.h"
#include "tandem/core/os/unique_id.h"
#include "tandem/core/status.h"

namespace tandem::autograd::ddp {
namespace {

namespace fs = std::filesystem;

constexpr std::string_view kCheckpointPrefix = "checkpoint-";
constexpr std::string_view kScratchPrefix = ".tandem-scratch-";
constexpr char kLockName[] = ".tandem-lock";

// A job that was killed keeps its lock until the system has freed its memory.
constexpr absl::Duration kLockTimeout = absl::Seconds(5);

std::string CheckpointName(int64_t number) {
  return absl::StrFormat("%s%08d", kCheckpointPrefix, number);
}

absl::Status FileError(const std::error_code& error, const fs::path& path) {
  return error ? SystemError(path.string(), error.value()) : absl::OkStatus();
}

// Returns the same status on every rank: the error of the lowest rank that
// gives one, with that rank's number. No rank returns before all have called
// it.
absl::Status AgreeOnStatus(const c10d::ProcessGroup& group,
                           const absl::Status& own) {
  // The rank is in the high digits of the number whose minimum is taken.
  constexpr int64_t kCodes = 100;
  int64_t least = own.ok() ? INT64_MAX : group.rank() * kCodes + own.raw_code();
  TANDEM_RETURN_IF_ERROR(
      group.AllReduce(Tensor::Borrow(absl::MakeSpan(&least, 1)), ReduceOp::kMin)
          .Wait());
  if (least == INT64_MAX) return absl::OkStatus();
  const auto rank = static_cast<int>(least / kCodes);
  TANDEM_ASSIGN_OR_RETURN(
      const std::string message,
      BroadcastText(group, std::string(MessageOf(own)), rank));
  return {static_cast<absl::StatusCode>(least % kCodes),
          absl::StrFormat("rank %d: %s", rank, message)};
}

}  // namespace

// Methods whose names end in OnAll are collectives. The others are rank 0's.
class CheckpointFolder::State {
 public:
  State(c10d::ProcessGroup group, fs::path path, int keep)
      : group_(std::move(group)), path_(std::move(path)), keep_(keep) {}

  const fs::path& path() const { return path_; }

  absl::Status OpenOnAll(bool needs_lock) {
    TANDEM_RETURN_IF_ERROR(
        ByRankZeroOnAll([&] { return CreateAndLock(needs_lock); }));
    TANDEM_ASSIGN_OR_RETURN(const fs::path scratch, NewScratchOnAll());
    absl::Status writable;
    if (access(scratch.c_str(), W_OK) != 0) {
      writable =
          SystemError("every rank must be able to write where rank 0 does");
    }
    writable = AgreeOnStatus(group_, writable);
    writable.Update(ByRankZeroOnAll([&] { return DeleteScratch(); }));
    return writable;
  }

  absl::Status SaveOnAll(absl::Span<const TensorPart> parts,
                         const CheckpointInfo& info) const {
    TANDEM_ASSIGN_OR_RETURN(const fs::path scratch, NewScratchOnAll());
    absl::Status status =
        AgreeOnStatus(group_, CatchExceptions([&] {
                        return WriteRankFile(scratch, group_.rank(),
                                             group_.size(), parts, info);
                      }));
    status.Update(ByRankZeroOnAll([&] {
      absl::Status committed = status.ok() ? Commit(scratch) : absl::OkStatus();
      committed.Update(DeleteScratch());
      return committed;
    }));
    return status;
  }

  absl::StatusOr<std::optional<CheckpointInfo>> RestoreOnAll(
      absl::Span<const TensorPart> parts) const {
    std::string name;
    TANDEM_RETURN_IF_ERROR(ByRankZeroOnAll([&] {
      TANDEM_ASSIGN_OR_RETURN(const std::vector<int64_t> numbers,
                              Checkpoints());
      if (!numbers.empty()) name = CheckpointName(numbers.back());
      return absl::OkStatus();
    }));
    TANDEM_ASSIGN_OR_RETURN(name, BroadcastText(group_, name, 0));
    if (name.empty()) return std::nullopt;
    absl::StatusOr<CheckpointInfo> info =
        CatchExceptions([&] { return ReadRankFiles(path_ / name, parts); });
    const absl::Status status = AgreeOnStatus(group_, info.status());
    TANDEM_RETURN_IF_ERROR(Annotate(
        status, absl::IsDataLoss(status) || absl::IsNotFound(status)
                    ? name + " (delete it to resume from any earlier one)"
                    : name));
    return *std::move(info);
  }

 private:
  // Calls `action` on rank 0, and returns its status on all.
  absl::Status ByRankZeroOnAll(absl::FunctionRef<absl::Status()> action) const {
    return AgreeOnStatus(group_, group_.rank() == 0 ? CatchExceptions(action)
                                                    : absl::OkStatus());
  }

  // Has rank 0 make a scratch folder, and returns its path.
  absl::StatusOr<fs::path> NewScratchOnAll() const {
    TANDEM_ASSIGN_OR_RETURN(const std::string name,
                            BroadcastText(group_, NewScratchName(), 0));
    TANDEM_RETURN_IF_ERROR(ByRankZeroOnAll([&] {
      std::error_code error;
      fs::create_directory(path_ / name, error);
      return FileError(error, path_ / name);
    }));
    return path_ / name;
  }

  static std::string NewScratchName() {
    return std::string(kScratchPrefix) + UniqueId();
  }

  absl::Status CreateAndLock(bool needs_lock) {
    if (keep_ < 1) {
      return InvalidArgument("it must keep at least 1 checkpoint, not %d",
                             keep_);
    }
    std::error_code error;
    const bool is_new = fs::create_directories(path_, error);
    TANDEM_RETURN_IF_ERROR(FileError(error, path_));
    if (is_new) TANDEM_RETURN_IF_ERROR(SyncFolder(path_ / ".."));
    const fs::path lock = path_ / kLockName;
    TANDEM_ASSIGN_OR_RETURN(
        lock_,
        Fd::FromCall(open(lock.c_str(), O_RDWR | O_CREAT | O_CLOEXEC, 0666),
                     lock.string()));
    const Deadline deadline = Deadline::After(kLockTimeout);
    const BackOff back_off(absl::Milliseconds(1), absl::Milliseconds(20));
    // Any other error means that the file system has no locks, as on some
    // clusters. The job then goes on without one.
    while (flock(lock_.get(), LOCK_EX | LOCK_NB) != 0 && errno == EWOULDBLOCK &&
           needs_lock) {
      if (deadline.Expired()) {
        return FailedPrecondition("another job is using it");
      }
      back_off.Sleep(deadline);
    }
    return absl::OkStatus();
  }

  // Returns the names in the folder that start with `prefix`.
  absl::StatusOr<std::vector<std::string>> NamesWith(
      std::string_view prefix) const {
    std::vector<std::string> names;
    std::error_code error;
    for (const auto& entry : fs::directory_iterator(path_, error)) {
      std::string name = entry.path().filename();
      if (name.starts_with(prefix)) names.push_back(std::move(name));
    }
    TANDEM_RETURN_IF_ERROR(FileError(error, path_));
    return names;
  }

  // Returns the numbers of the checkpoints, in ascending order. Anything whose
  // name Save would not have chosen is the user's, and is left alone.
  absl::StatusOr<std::vector<int64_t>> Checkpoints() const {
    TANDEM_ASSIGN_OR_RETURN(const auto names, NamesWith(kCheckpointPrefix));
    std::vector<int64_t> numbers;
    for (const std::string& name : names) {
      uint32_t number = 0;
      if (absl::SimpleAtoi(name.substr(kCheckpointPrefix.size()), &number) &&
          name == CheckpointName(number)) {
        numbers.push_back(number);
      }
    }
    std::ranges::sort(numbers);
    return numbers;
  }

  // Makes `scratch` the latest checkpoint, and gives those that are no longer
  // kept scratch names.
  absl::Status Commit(const fs::path& scratch) const {
    flock(lock_.get(), LOCK_EX | LOCK_NB);  // Reopen may not have got it.
    TANDEM_RETURN_IF_ERROR(CheckRankFiles(scratch));
    TANDEM_ASSIGN_OR_RETURN(std::vector<int64_t> numbers, Checkpoints());
    numbers.push_back(numbers.empty() ? 1 : numbers.back() + 1);
    TANDEM_RETURN_IF_ERROR(
        RenameDurably(scratch, path_ / CheckpointName(numbers.back())));
    // The new checkpoint is safe. An old one that stays is retired by a later
    // call.
    for (int64_t i = 0; i < std::ssize(numbers) - keep_; ++i) {
      RenameDurably(path_ / CheckpointName(numbers[i]),
                    path_ / NewScratchName())
          .IgnoreError();
    }
    return absl::OkStatus();
  }

  // Deletes the scratch folders. One that a rank of a killed job is still
  // writing to may stay until the next time, which is no error.
  absl::Status DeleteScratch() const {
    TANDEM_ASSIGN_OR_RETURN(const auto names, NamesWith(kScratchPrefix));
    std::error_code ignored;
    for (const std::string& name : names) fs::remove_all(path_ / name, ignored);
    return absl::OkStatus();
  }

  const c10d::ProcessGroup group_;
  const fs::path path_;
  const int keep_;
  Fd lock_;  // Open only on rank 0.
};

absl::StatusOr<CheckpointFolder> CheckpointFolder::Open(
    const c10d::ProcessGroup& group, const std::string& path, int keep) {
  return OpenAndLock(group, path, keep, /*needs_lock=*/true);
}

absl::StatusOr<CheckpointFolder> CheckpointFolder::Reopen(
    const c10d::ProcessGroup& group, const std::string& path, int keep) {
  return OpenAndLock(group, path, keep, /*needs_lock=*/false);
}

absl::StatusOr<CheckpointFolder> CheckpointFolder::OpenAndLock(
    const c10d::ProcessGroup& group, const std::string& path, int keep,
    bool needs_lock) {
  auto state = std::make_shared<State>(group, path, keep);
  TANDEM_RETURN_IF_ERROR(Annotate(state->OpenOnAll(needs_lock),
                                  "cannot keep checkpoints in " + path));
  return CheckpointFolder(std::move(state));
}

absl::Status CheckpointFolder::Save(absl::Span<const TensorPart> parts,
                                    const CheckpointInfo& info) const {
  return Annotate(state_->SaveOnAll(parts, info),
                  "cannot save a checkpoint in " + state_->path().string());
}

absl::StatusOr<std::optional<CheckpointInfo>> CheckpointFolder::RestoreLatest(
    absl::Span<const TensorPart> parts) const {
  auto info = state_->RestoreOnAll(parts);
  TANDEM_RETURN_IF_ERROR(Annotate(
      info.status(), "cannot restore from " + state_->path().string()));
  return info;
}

}  // namespace tandem::autograd::ddp
