#include "tandem/core/os/files.h"

#include <fcntl.h>
#include <unistd.h>

#include <cerrno>
#include <cstdio>

#include "tandem/core/os/fd.h"
#include "tandem/core/os/unique_id.h"
#include "tandem/core/status.h"

namespace tandem {

absl::Status ReadAt(int fd, uint64_t offset, void* out, size_t size) {
  for (size_t done = 0; done < size;) {
    const ssize_t count =
        pread(fd, static_cast<char*>(out) + done, size - done, offset + done);
    if (count < 0 && errno == EINTR) continue;
    if (count < 0) return SystemError("read");
    if (count == 0) return DataLoss("the file ends at byte %d", offset + done);
    done += count;
  }
  return absl::OkStatus();
}

absl::Status SyncFolder(const std::filesystem::path& folder) {
  TANDEM_ASSIGN_OR_RETURN(
      const Fd fd,
      Fd::FromCall(open(folder.c_str(), O_RDONLY | O_CLOEXEC), "open"));
  // EINVAL means that the file system has no way to sync a folder.
  return fsync(fd.get()) == 0 || errno == EINVAL ? absl::OkStatus()
                                                 : SystemError("fsync");
}

absl::Status RenameDurably(const std::filesystem::path& from,
                           const std::filesystem::path& to) {
  if (std::rename(from.c_str(), to.c_str()) != 0) return SystemError("rename");
  return SyncFolder(to.has_parent_path() ? to.parent_path() : ".");
}

absl::Status ReplaceFile(const std::filesystem::path& path,
                         absl::FunctionRef<absl::Status(int fd)> write) {
  const std::filesystem::path partial =
      path.parent_path() / (UniqueId() + ".partial");
  TANDEM_ASSIGN_OR_RETURN(
      const Fd fd,
      Fd::FromCall(
          open(partial.c_str(), O_WRONLY | O_CREAT | O_EXCL | O_CLOEXEC, 0666),
          "open"));
  absl::Status status = write(fd.get());
  if (status.ok() && fsync(fd.get()) != 0) status = SystemError("fsync");
  if (status.ok()) status = RenameDurably(partial, path);
  if (!status.ok()) unlink(partial.c_str());
  return status;
}

}  // namespace tandem
