#ifndef TANDEM_CORE_FORK_SHARED_RESOURCES_H_
#define TANDEM_CORE_FORK_SHARED_RESOURCES_H_

#include <cstddef>

#include "absl/functional/function_ref.h"

namespace tandem {

// The list of the descriptors and mappings that fork would share between parent
// and child, and that the child gives up before fork returns. Fd and Mapping,
// in core/os, keep it up to date.
//
// Thread-safe. One lock guards the list, and fork holds that lock.
class SharedResources {
 public:
  // Calls `open`, which returns a new descriptor or -1 and must not block, and
  // lists the descriptor. No fork comes between the two. Returns what `open`
  // does, with its errno.
  static int OpenDescriptor(absl::FunctionRef<int()> open);

  // Removes `fd` from the list, and with `close` also closes it.
  static void RemoveDescriptor(int fd, bool close);

  // Lists `bytes` bytes at `data`, which are a shared mapping of the listed
  // descriptor `fd` from `file_offset` on. A child maps them privately instead,
  // so it can read them, but its writes do not reach the file. List only
  // pages that are in use, since they count towards the child's `ulimit -d`.
  static void AddMapping(std::byte* data, size_t bytes, int fd,
                         size_t file_offset);

  // Removes any part of the given range from the list.
  static void RemoveMapping(std::byte* data, size_t bytes);

  // The fork handlers call these.
  static void BeforeFork();
  static void AfterForkInParent();
  static void AfterForkInChild();
};

}  // namespace tandem

#endif  // TANDEM_CORE_FORK_SHARED_RESOURCES_H_
