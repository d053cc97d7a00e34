#include "tandem/c10d/store/journal/file_io.h"

#include <sys/stat.h>
#include <unistd.h>

#include <cerrno>

#include "tandem/core/os/limits.h"
#include "tandem/core/status.h"

namespace tandem::c10d {

uint64_t ExtendChecksum(uint64_t checksum, std::string_view bytes) {
  for (const char byte : bytes) {
    checksum = (checksum ^ static_cast<uint8_t>(byte)) * 0x100000001B3;
  }
  return checksum;
}

absl::StatusOr<uint64_t> FileSize(const Fd& file) {
  struct stat file_status = {};
  if (fstat(file.get(), &file_status) != 0) return SystemError("fstat");
  if (!S_ISREG(file_status.st_mode)) {
    return InvalidArgument("it is no regular file");
  }
  return file_status.st_size;
}

absl::Status WriteAt(const Fd& file, uint64_t offset, std::string_view bytes) {
  // Writing past the limit would raise SIGXFSZ, which kills the process.
  if (offset + bytes.size() > MaxFileBytes()) {
    return ResourceExhausted("the file would exceed ulimit -f");
  }
  for (size_t done = 0; done < bytes.size();) {
    const ssize_t count =
        pwrite(file.get(), bytes.data() + done, bytes.size() - done,
               static_cast<off_t>(offset + done));
    if (count < 0 && errno != EINTR) return SystemError("write");
    if (count > 0) done += count;
  }
  return absl::OkStatus();
}

}  // namespace tandem::c10d
