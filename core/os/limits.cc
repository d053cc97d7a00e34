#include "tandem/core/os/limits.h"

#include <fcntl.h>
#include <sys/resource.h>

#include <algorithm>
#include <climits>

#include "absl/strings/str_format.h"

namespace tandem {

absl::Status CheckDescriptorsAvailable(size_t needed,
                                       std::string_view purpose) {
  rlimit descriptors = {RLIM_INFINITY, RLIM_INFINITY};
  getrlimit(RLIMIT_NOFILE, &descriptors);
  const size_t limit = std::min<size_t>(descriptors.rlim_cur, INT_MAX);
  // The kernel hands out the lowest free number, so the free ones are found
  // soonest from the top. Listing /proc/self/fd would itself need a descriptor.
  size_t available = 0;
  for (int fd = static_cast<int>(limit); fd > 0 && available < needed;) {
    if (fcntl(--fd, F_GETFD) < 0) ++available;
  }
  if (available >= needed) return absl::OkStatus();
  return absl::ResourceExhaustedError(absl::StrFormat(
      "%s needs %d file descriptors, but ulimit -n is %d, which leaves %d "
      "free; raise it to at least %d",
      purpose, needed, limit, available, limit - available + needed));
}

}  // namespace tandem
