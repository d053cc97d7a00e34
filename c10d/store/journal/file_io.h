// What the file of a FileStore and the journal of a server both need: a
// checksum, and writes that report a limit instead of raising a signal.

#ifndef TANDEM_C10D_STORE_JOURNAL_FILE_IO_H_
#define TANDEM_C10D_STORE_JOURNAL_FILE_IO_H_

#include <cstdint>
#include <string_view>

#include "absl/status/status.h"
#include "absl/status/statusor.h"
#include "tandem/core/os/fd.h"

namespace tandem::c10d {

// The checksum of no bytes: the offset basis of 64-bit FNV-1a.
inline constexpr uint64_t kEmptyChecksum = 0xCBF29CE484222325;

// Returns the 64-bit FNV-1a hash `checksum`, continued over `bytes`.
uint64_t ExtendChecksum(uint64_t checksum, std::string_view bytes);

// Returns the size of `file`, or InvalidArgument if it is not a regular file.
absl::StatusOr<uint64_t> FileSize(const Fd& file);

// Writes all of `bytes` at `offset`. After an error, some may have been
// written.
absl::Status WriteAt(const Fd& file, uint64_t offset, std::string_view bytes);

}  // namespace tandem::c10d

#endif  // TANDEM_C10D_STORE_JOURNAL_FILE_IO_H_
