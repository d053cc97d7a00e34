#include "tandem/c10d/store/journal/record_file.h"

#include <fcntl.h>
#include <sys/file.h>
#include <sys/stat.h>
#include <unistd.h>

#include <algorithm>
#include <array>
#include <cerrno>
#include <cstdio>
#include <cstring>
#include <utility>

#include "absl/cleanup/cleanup.h"
#include "tandem/c10d/store/journal/file_io.h"
#include "tandem/c10d/store/wire/protocol.h"
#include "tandem/core/os/back_off.h"
#include "tandem/core/os/files.h"
#include "tandem/core/status.h"

namespace tandem::c10d {
namespace {

constexpr std::string_view kJournalMagic = "TANDEM-JOURNAL";
constexpr uint16_t kJournalVersion = 1;

// How many bytes of small records are read or written with one system call.
constexpr size_t kRecordBufferBytes = size_t{256} << 10;

// No record is longer: the largest holds one request, value or reply, with a
// key and a few integers.
constexpr uint64_t kMaxPayloadBytes =
    protocol::kMaxMessageBytes + 2 * protocol::kMaxKeyBytes;

struct FileHeader {
  std::array<char, kJournalMagic.size()> magic = {};
  uint16_t version = kJournalVersion;
  uint64_t store_id = 0;
  // The offset at which the snapshot ends. A snapshot is complete before it
  // gets the journal's name, so a file that ends earlier is damaged, not torn.
  uint64_t snapshot_end = 0;
  uint64_t checksum = 0;  // Of the fields above.
};
static_assert(sizeof(FileHeader) == 40);

struct RecordHeader {
  uint64_t payload_bytes = 0;
  uint64_t payload_checksum = kEmptyChecksum;
  // Of the fields above. Without it, a damaged length that points past the end
  // of the file would look like a torn record.
  uint64_t checksum = 0;
};

template <typename Header>
std::string_view BytesOf(const Header& header) {
  return {reinterpret_cast<const char*>(&header), sizeof(header)};
}

// Returns the value that header.checksum should have.
template <typename Header>
uint64_t ChecksumOf(const Header& header) {
  return ExtendChecksum(kEmptyChecksum,
                        BytesOf(header).substr(0, offsetof(Header, checksum)));
}

absl::Status WriteFileHeader(const Fd& file, uint64_t store_id,
                             uint64_t snapshot_end) {
  FileHeader header = {.store_id = store_id, .snapshot_end = snapshot_end};
  kJournalMagic.copy(header.magic.data(), header.magic.size());
  header.checksum = ChecksumOf(header);
  return WriteAt(file, 0, BytesOf(header));
}

absl::StatusOr<FileHeader> ReadFileHeader(const Fd& file, uint64_t file_size) {
  FileHeader header;
  const size_t size = std::min<uint64_t>(file_size, sizeof(header));
  TANDEM_RETURN_IF_ERROR(ReadAt(file.get(), 0, &header, size));
  const std::string_view bytes = BytesOf(header).substr(0, size);
  if (!bytes.starts_with(kJournalMagic)) {
    return FailedPrecondition("it holds %s: byte 0 does not start \"%s\"",
                              bytes.starts_with("TANDEM-STORE")
                                  ? "a FileStore, not a journal"
                                  : "something other than a journal",
                              kJournalMagic);
  }
  if (header.version > kJournalVersion) {
    return FailedPrecondition(
        "its format is version %d, from a newer Tandem; this one reads version "
        "%d",
        header.version, kJournalVersion);
  }
  if (size < sizeof(header) || header.checksum != ChecksumOf(header)) {
    return DataLoss(
        "the file's header at byte 0 is damaged: %s",
        size < sizeof(header) ? "it is cut short" : "its checksum is wrong");
  }
  return header;
}

// Reads a file from front to back through a buffer.
class BufferedReader {
 public:
  BufferedReader(const Fd& file, uint64_t file_size)
      : file_(file), file_size_(file_size) {}

  // Returns `count` bytes at `offset`, which are valid until the next call.
  // They must lie within the file, and `offset` must never decrease.
  absl::StatusOr<std::string_view> Read(uint64_t offset, size_t count) {
    if (offset + count > start_ + buffer_.size()) {
      start_ = offset;
      buffer_.resize(std::min<uint64_t>(std::max(count, kRecordBufferBytes),
                                        file_size_ - offset));
      TANDEM_RETURN_IF_ERROR(
          ReadAt(file_.get(), offset, buffer_.data(), buffer_.size()));
    }
    return std::string_view(buffer_).substr(offset - start_, count);
  }

 private:
  const Fd& file_;
  const uint64_t file_size_;
  uint64_t start_ = 0;  // The offset of buffer_ in the file.
  std::string buffer_;
};

// Writes consecutive records through a buffer.
class RecordWriter {
 public:
  RecordWriter(const Fd& file, uint64_t offset)
      : file_(file), offset_(offset) {}

  absl::Status Add(RecordFile::Pieces payload) {
    RecordHeader header;
    for (const std::string_view piece : payload) {
      header.payload_bytes += piece.size();
      header.payload_checksum = ExtendChecksum(header.payload_checksum, piece);
    }
    header.checksum = ChecksumOf(header);
    buffer_.append(BytesOf(header));
    for (const std::string_view piece : payload) {
      if (buffer_.size() + piece.size() <= kRecordBufferBytes) {
        buffer_.append(piece);
      } else {
        TANDEM_RETURN_IF_ERROR(Flush().status());
        TANDEM_RETURN_IF_ERROR(WriteAt(file_, offset_, piece));
        offset_ += piece.size();
      }
    }
    return absl::OkStatus();
  }

  // Writes what is buffered, and returns the offset at which the records end.
  absl::StatusOr<uint64_t> Flush() {
    TANDEM_RETURN_IF_ERROR(WriteAt(file_, offset_, buffer_));
    offset_ += buffer_.size();
    buffer_.clear();
    return offset_;
  }

 private:
  const Fd& file_;
  uint64_t offset_;  // Where buffer_ belongs in the file.
  std::string buffer_;
};

// Opens `path` to read and write, with further `flags`. A child made by fork
// must not get the descriptor, since it would then keep the lock.
absl::StatusOr<Fd> OpenForRecords(const char* path, int flags) {
  Fd file = Fd::Open([&] {
    return open(path, O_RDWR | O_CREAT | O_CLOEXEC | O_NONBLOCK | flags, 0600);
  });
  if (!file.is_open()) return SystemError("open");
  return file;
}

// Opens or creates the file at `path`, and takes its lock. The kernel releases
// the lock with the descriptor, even after kill -9.
absl::StatusOr<Fd> OpenAndLock(const std::string& path, Deadline deadline) {
  const BackOff back_off(absl::Microseconds(200), absl::Milliseconds(20));
  while (true) {
    TANDEM_ASSIGN_OR_RETURN(Fd file, OpenForRecords(path.c_str(), 0));
    if (flock(file.get(), LOCK_EX | LOCK_NB) == 0) {
      // The holder may have renamed a new, locked file over this one and then
      // closed this one. Only the lock of the file that has the name counts.
      struct stat locked = {};
      struct stat named = {};
      if (fstat(file.get(), &locked) != 0 || stat(path.c_str(), &named) != 0) {
        return SystemError("stat");
      }
      if (locked.st_dev == named.st_dev && locked.st_ino == named.st_ino) {
        return file;
      }
    } else if (errno != EWOULDBLOCK) {
      return SystemError("locking the file");
    }
    if (deadline.Expired()) {
      return FailedPrecondition("it is in use by another server");
    }
    back_off.Sleep(deadline);
  }
}

}  // namespace

RecordFile::RecordFile(std::filesystem::path path, Fd file)
    : path_(std::move(path)),
      scratch_path_(path_.string() + ".compacting"),
      file_(std::move(file)) {}

absl::StatusOr<std::unique_ptr<RecordFile>> RecordFile::Open(
    const std::string& path, Deadline lock_deadline,
    absl::FunctionRef<absl::Status(std::string_view)> visit) {
  TANDEM_ASSIGN_OR_RETURN(Fd locked, OpenAndLock(path, lock_deadline));
  TANDEM_ASSIGN_OR_RETURN(const uint64_t size, FileSize(locked));
  std::error_code error;
  std::filesystem::path real_path = std::filesystem::canonical(path, error);
  if (error) return SystemError("resolving the path", error.value());
  if (access(real_path.parent_path().c_str(), W_OK) != 0) {
    return SystemError("compaction must be able to write to its folder");
  }
  std::unique_ptr<RecordFile> file(
      new RecordFile(std::move(real_path), std::move(locked)));
  TANDEM_RETURN_IF_ERROR(size == 0 ? file->Create() : file->Load(size, visit));
  TANDEM_RETURN_IF_ERROR(file->RemoveTornTail());
  unlink(file->scratch_path_.c_str());
  return file;
}

absl::Status RecordFile::Create() {
  store_id_ = protocol::RandomId();
  absl::Status status = WriteFileHeader(file_, store_id_, sizeof(FileHeader));
  if (status.ok()) {
    size_ = sizeof(FileHeader);
  } else {
    has_torn_tail_ = true;
    RemoveTornTail().IgnoreError();
  }
  return status;
}

absl::Status RecordFile::Load(
    uint64_t file_size,
    absl::FunctionRef<absl::Status(std::string_view)> visit) {
  TANDEM_ASSIGN_OR_RETURN(const FileHeader file_header,
                          ReadFileHeader(file_, file_size));
  store_id_ = file_header.store_id;
  size_ = sizeof(FileHeader);
  uint64_t number = 1;
  const auto damaged = [&](std::string_view cause) {
    return DataLoss("record %d at byte %d is damaged: %s", number, size_,
                    cause);
  };
  BufferedReader reader(file_, file_size);
  for (; file_size - size_ >= sizeof(RecordHeader); ++number) {
    RecordHeader header;
    TANDEM_ASSIGN_OR_RETURN(std::string_view bytes,
                            reader.Read(size_, sizeof(header)));
    std::memcpy(&header, bytes.data(), sizeof(header));
    if (header.checksum != ChecksumOf(header)) {
      return damaged("the checksum of its header is wrong");
    }
    if (header.payload_bytes > kMaxPayloadBytes) {
      return damaged("it is longer than any record can be");
    }
    const uint64_t start = size_ + sizeof(header);
    if (header.payload_bytes > file_size - start) break;
    TANDEM_ASSIGN_OR_RETURN(bytes, reader.Read(start, header.payload_bytes));
    if (header.payload_checksum != ExtendChecksum(kEmptyChecksum, bytes)) {
      return damaged("the checksum of its payload is wrong");
    }
    if (const absl::Status status = visit(bytes); !status.ok()) {
      return damaged(MessageOf(status));
    }
    size_ = start + header.payload_bytes;
  }
  if (size_ < file_header.snapshot_end) {
    return damaged("the file ends within its snapshot");
  }
  has_torn_tail_ = size_ < file_size;
  return absl::OkStatus();
}

absl::Status RecordFile::RemoveTornTail() {
  if (has_torn_tail_ && ftruncate(file_.get(), size_) != 0) {
    return SystemError("ftruncate");
  }
  has_torn_tail_ = false;
  return absl::OkStatus();
}

absl::Status RecordFile::Append(Pieces payload) {
  TANDEM_RETURN_IF_ERROR(RemoveTornTail());
  // If this removal fails too, the next Append or Open repeats it.
  const absl::Cleanup roll_back = [&] { RemoveTornTail().IgnoreError(); };
  has_torn_tail_ = true;
  RecordWriter writer(file_, size_);
  TANDEM_RETURN_IF_ERROR(writer.Add(payload));
  TANDEM_ASSIGN_OR_RETURN(size_, writer.Flush());
  has_torn_tail_ = is_data_synced_ = false;
  return absl::OkStatus();
}

// This does not use ReplaceFile, whose scratch files have random names. Those
// that killed servers left could not be told from other programs' files.
absl::Status RecordFile::Rewrite(
    absl::FunctionRef<absl::Status(AddRecord)> write_snapshot) {
  const absl::Cleanup remove_scratch = [&] { unlink(scratch_path_.c_str()); };
  TANDEM_ASSIGN_OR_RETURN(Fd scratch,
                          OpenForRecords(scratch_path_.c_str(), O_EXCL));
  // Lock the new file before it gets the name, so that the name is never free.
  if (flock(scratch.get(), LOCK_EX | LOCK_NB) != 0) {
    return SystemError("locking the file");
  }
  // Keep the permissions, on a file system that has them.
  if (struct stat old = {}; fstat(file_.get(), &old) == 0) {
    fchmod(scratch.get(), old.st_mode & ACCESSPERMS);
  }
  RecordWriter writer(scratch, sizeof(FileHeader));
  TANDEM_RETURN_IF_ERROR(
      write_snapshot([&](Pieces payload) { return writer.Add(payload); }));
  TANDEM_ASSIGN_OR_RETURN(const uint64_t size, writer.Flush());
  TANDEM_RETURN_IF_ERROR(WriteFileHeader(scratch, store_id_, size));
  // Without this, a loss of power could leave the name on an empty file.
  if (fsync(scratch.get()) != 0) return SystemError("fsync");
  if (std::rename(scratch_path_.c_str(), path_.c_str()) != 0) {
    return SystemError("rename");
  }
  file_ = std::move(scratch);
  size_ = size;
  is_data_synced_ = true;
  has_torn_tail_ = is_name_synced_ = false;
  return absl::OkStatus();
}

absl::Status RecordFile::Sync() {
  if (!is_data_synced_ && fdatasync(file_.get()) != 0) {
    return SystemError("fdatasync");
  }
  is_data_synced_ = true;
  if (!is_name_synced_) TANDEM_RETURN_IF_ERROR(SyncFolder(path_.parent_path()));
  is_name_synced_ = true;
  return absl::OkStatus();
}

}  // namespace tandem::c10d
