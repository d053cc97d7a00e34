// Reading a file at an offset, and changing files so that a crash of the
// process or the host leaves either the old state or the new.

#ifndef TANDEM_CORE_OS_FILES_H_
#define TANDEM_CORE_OS_FILES_H_

#include <cstddef>
#include <cstdint>
#include <filesystem>

#include "absl/functional/function_ref.h"
#include "absl/status/status.h"

namespace tandem {

// Reads `size` bytes from `offset` on. Returns DataLoss if the file ends first.
absl::Status ReadAt(int fd, uint64_t offset, void* out, size_t size);

// Returns once the list of names in `folder` is on the disk.
absl::Status SyncFolder(const std::filesystem::path& folder);

// Renames `from` to `to` in one folder, and returns once that is on the disk.
absl::Status RenameDurably(const std::filesystem::path& from,
                           const std::filesystem::path& to);

// Creates or replaces the file `path` with what `write` writes to the
// descriptor that it is given, and returns once that is on the disk. After an
// error or a crash, `path` is either as it was or complete. A crash may leave a
// file beside it whose name ends in ".partial".
absl::Status ReplaceFile(const std::filesystem::path& path,
                         absl::FunctionRef<absl::Status(int fd)> write);

}  // namespace tandem

#endif  // TANDEM_CORE_OS_FILES_H_
