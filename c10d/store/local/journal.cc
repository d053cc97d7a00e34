#include "tandem/c10d/store/local/journal.h"

#include <fcntl.h>
#include <sys/stat.h>
#include <unistd.h>

#include <cerrno>
#include <filesystem>

#include "tandem/c10d/store/journal/file_io.h"
#include "tandem/core/os/back_off.h"
#include "tandem/core/os/files.h"
#include "tandem/core/os/memory.h"
#include "tandem/core/status.h"

namespace tandem::c10d {
namespace {

// The offsets of the file's two one-byte locks. Both are open file description
// locks, which the kernel releases with the descriptor, even after kill -9. A
// user holds the access lock exclusively while it reads or writes. All users
// share the presence lock for as long as they have the file open.
constexpr off_t kAccessByte = 0;
constexpr off_t kPresenceByte = 1;

// Returns the fcntl argument for a lock of `type` on one byte.
struct flock LockOn(off_t byte, int type) {
  return {.l_type = static_cast<int16_t>(type),
          .l_whence = SEEK_SET,
          .l_start = byte,
          .l_len = 1};
}

absl::Status Damaged() { return DataLoss("the file is damaged"); }

}  // namespace

absl::StatusOr<std::unique_ptr<Journal>> Journal::Open(const std::string& path,
                                                       bool reset_abandoned,
                                                       Deadline deadline) {
  TANDEM_ASSIGN_OR_RETURN(
      Fd file,
      Fd::FromCall(open(path.c_str(), O_RDWR | O_CREAT | O_CLOEXEC, 0600),
                   "open"));
  struct stat identity = {};
  if (fstat(file.get(), &identity) != 0) return SystemError("fstat");
  std::error_code ignored;
  std::unique_ptr<Journal> journal(new Journal(
      std::filesystem::absolute(path, ignored), std::move(file), identity));
  TANDEM_RETURN_IF_ERROR(
      RetryUntilLocked(deadline, [&] { return journal->TryLock(); }));
  const absl::Status status = journal->AddUser(reset_abandoned);
  journal->Unlock();
  TANDEM_RETURN_IF_ERROR(status);
  return journal;
}

absl::Status Journal::RetryUntilLocked(
    Deadline deadline, absl::FunctionRef<absl::StatusOr<bool>()> attempt) {
  const BackOff back_off(absl::Microseconds(20), absl::Milliseconds(20),
                         /*divisor=*/8);
  while (true) {
    TANDEM_ASSIGN_OR_RETURN(const bool locked, attempt());
    if (locked) return absl::OkStatus();
    if (deadline.Expired()) {
      return DeadlineExceeded("another process keeps the file locked");
    }
    back_off.Sleep(deadline);
  }
}

absl::Status Journal::Reopen() {
  TANDEM_ASSIGN_OR_RETURN(Fd file,
                          Fd::FromCall(open(path_.c_str(), O_RDWR | O_CLOEXEC),
                                       "opening the file again after fork"));
  struct stat found = {};
  if (fstat(file.get(), &found) != 0) return SystemError("fstat");
  if (found.st_dev != identity_.st_dev || found.st_ino != identity_.st_ino) {
    return FailedPrecondition("the file has been replaced since it was opened");
  }
  const struct flock presence = LockOn(kPresenceByte, F_RDLCK);
  if (fcntl(file.get(), F_OFD_SETLK, &presence) != 0) {
    return SystemError("locking the file");
  }
  file_ = std::move(file);
  return absl::OkStatus();
}

absl::StatusOr<bool> Journal::TryLock() {
  if (!file_.is_open()) TANDEM_RETURN_IF_ERROR(Reopen());
  const struct flock lock = LockOn(kAccessByte, F_WRLCK);
  if (fcntl(file_.get(), F_OFD_SETLK, &lock) == 0) return true;
  if (errno == EAGAIN || errno == EACCES) return false;
  return SystemError("locking the file");
}

void Journal::Unlock() {
  const struct flock lock = LockOn(kAccessByte, F_UNLCK);
  fcntl(file_.get(), F_OFD_SETLK, &lock);
}

absl::StatusOr<std::string> Journal::ReadNew() {
  TANDEM_ASSIGN_OR_RETURN(const Header header, ReadHeader());
  if (header.bytes < seen_.bytes) return Damaged();
  std::string requests(header.bytes - seen_.bytes, '\0');
  TANDEM_RETURN_IF_ERROR(ReadAt(file_.get(), sizeof(Header) + seen_.bytes,
                                requests.data(), requests.size()));
  if (ExtendChecksum(seen_.checksum, requests) != header.checksum) {
    return Damaged();
  }
  seen_ = header;
  return requests;
}

absl::Status Journal::Append(std::string_view request) {
  Header header = seen_;
  header.bytes += request.size();
  header.checksum = ExtendChecksum(header.checksum, request);
  TANDEM_RETURN_IF_ERROR(WriteAt(file_, sizeof(Header) + seen_.bytes, request));
  TANDEM_RETURN_IF_ERROR(WriteHeader(header));
  seen_ = header;
  return absl::OkStatus();
}

absl::Status Journal::RemoveUser(bool store_is_empty) {
  TANDEM_ASSIGN_OR_RETURN(Header header, ReadHeader());
  --header.users;
  return header.users == 0 && store_is_empty ? Clear() : WriteHeader(header);
}

absl::Status Journal::AddUser(bool reset_abandoned) {
  TANDEM_ASSIGN_OR_RETURN(const uint64_t size, FileSize(file_));
  if (size == 0) TANDEM_RETURN_IF_ERROR(Clear());
  TANDEM_ASSIGN_OR_RETURN(Header header, ReadHeader());

  // The file is abandoned if its header counts users but no one else holds the
  // presence lock.
  struct flock others = LockOn(kPresenceByte, F_WRLCK);
  const struct flock own = LockOn(kPresenceByte, F_RDLCK);
  if (fcntl(file_.get(), F_OFD_GETLK, &others) != 0 ||
      fcntl(file_.get(), F_OFD_SETLK, &own) != 0) {
    return SystemError("locking the file");
  }
  if (header.users > 0 && others.l_type == F_UNLCK) {
    if (!reset_abandoned) {
      return FailedPrecondition(
          "it is left over from a job that did not close it; delete it, or set "
          "reset_abandoned");
    }
    TANDEM_RETURN_IF_ERROR(Clear());
    header = {};
  }
  ++header.users;
  return WriteHeader(header);
}

absl::StatusOr<Journal::Header> Journal::ReadHeader() const {
  TANDEM_ASSIGN_OR_RETURN(const uint64_t size, FileSize(file_));
  Header header = {.magic = {}};
  if (size >= sizeof(Header)) {
    TANDEM_RETURN_IF_ERROR(ReadAt(file_.get(), 0, &header, sizeof(header)));
  }
  if (header.magic != Header().magic) {
    return FailedPrecondition("it holds something other than a store");
  }
  if (header.version != Header().version) {
    return FailedPrecondition("its format is version %d, from a newer Tandem",
                              header.version);
  }
  if (header.bytes > size - sizeof(Header)) return Damaged();
  return header;
}

absl::Status Journal::WriteHeader(const Header& header) const {
  return WriteAt(file_, 0,
                 {reinterpret_cast<const char*>(&header), sizeof(header)});
}

absl::Status Journal::Clear() const {
  TANDEM_RETURN_IF_ERROR(WriteHeader({}));
  return ftruncate(file_.get(), sizeof(Header)) == 0 ? absl::OkStatus()
                                                     : SystemError("ftruncate");
}

}  // namespace tandem::c10d
