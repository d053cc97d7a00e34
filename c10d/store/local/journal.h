#ifndef TANDEM_C10D_STORE_LOCAL_JOURNAL_H_
#define TANDEM_C10D_STORE_LOCAL_JOURNAL_H_

#include <array>
#include <cstdint>
#include <memory>
#include <string>
#include <string_view>
#include <utility>

#include "absl/functional/function_ref.h"
#include "absl/status/status.h"
#include "absl/status/statusor.h"
#include "tandem/core/deadline.h"
#include "tandem/core/os/fd.h"

namespace tandem::c10d {

// The file behind a FileStore: a header, and the requests that have changed the
// store. docs/store.md gives the format.
//
// The header is written last and says how many bytes count, so a writer that is
// killed leaves either all of a request or none.
//
// Thread-compatible.
class Journal {
 public:
  static absl::StatusOr<std::unique_ptr<Journal>> Open(const std::string& path,
                                                       bool reset_abandoned,
                                                       Deadline deadline);

  // Calls `attempt` until it gets the file's lock. The system's own wait for a
  // lock has no deadline, and the holder may be stopped.
  static absl::Status Retry(Deadline deadline,
                            absl::FunctionRef<absl::StatusOr<bool>()> attempt);

  absl::StatusOr<bool> TryLock();
  void Unlock();

  // The rest need the lock, and ReadNew comes first.

  // The requests that others have added since the last call.
  absl::StatusOr<std::string> ReadNew();

  absl::Status Append(std::string_view request);

  // Records an orderly end. The last user of an empty store drops its history.
  absl::Status Leave(bool store_is_empty);

 private:
  struct Header {
    std::array<char, 12> magic = {'T', 'A', 'N', 'D', 'E', 'M',
                                  '-', 'S', 'T', 'O', 'R', 'E'};
    uint32_t version = 1;
    uint64_t bytes = 0;                      // Of requests.
    uint64_t checksum = 0xCBF29CE484222325;  // Of those, by FNV-1a.
    uint64_t users = 0;                      // Who opened it and have not left.
  };

  explicit Journal(Fd file) : file_(std::move(file)) {}

  absl::Status Enter(bool reset_abandoned);
  absl::StatusOr<Header> ReadHeader() const;
  absl::Status WriteHeader(const Header& header) const;
  absl::Status Clear() const;

  const Fd file_;
  Header seen_;  // As far as this process has read.
};

}  // namespace tandem::c10d

#endif  // TANDEM_C10D_STORE_LOCAL_JOURNAL_H_
