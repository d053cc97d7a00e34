#ifndef TANDEM_INTEGRATIONS_PYTORCH_NATIVE_BACKEND_GROUP_H_
#define TANDEM_INTEGRATIONS_PYTORCH_NATIVE_BACKEND_GROUP_H_

#include <sys/types.h>
#include <unistd.h>

#include <chrono>
#include <memory>
#include <mutex>
#include <torch/csrc/distributed/c10d/Store.hpp>

#include "tandem/integrations/pytorch/native/backend/store_adapter.h"

namespace tandem::pytorch {

// The life of one of Tandem's groups inside a Python process: from its creation
// until the first of destroy_process_group, the backend's destruction and the
// interpreter's exit.
//
// Thread-safe.
class Group {
 public:
  // Creates a group on PyTorch's store. Blocks until all ranks have arrived.
  // Ctrl-C ends the wait, and so does the loss of a rank of an adopted group.
  // See GlobalRanks for `global_ranks`.
  static std::shared_ptr<Group> Join(
      const c10::intrusive_ptr<c10d::Store>& store, int rank, int size,
      std::chrono::milliseconds timeout, c10::IntArrayRef global_ranks);

  // Takes over a group that was created on Tandem's own store: see job.h.
  static std::shared_ptr<Group> Adopt(Owned<tandem_group> handle);

  // Closes every group that this process has created. It runs at exit, so that
  // peers see an orderly end and no callback enters a finalised interpreter.
  static void CloseAll();

  ~Group() { Close(); }

  // Returns the group's handle. Throws if the group is closed.
  std::shared_ptr<tandem_group> handle() const;

  // Returns whether the group came from Adopt.
  bool is_adopted() const { return store_ == nullptr; }

  // Fails the group on all ranks, unless it is closed.
  void Abort(const char* reason);

  // Gives pending operations a short time to finish, aborts the group if they
  // do not, and waits for its callbacks. It may be called more than once.
  void Close();

 private:
  explicit Group(std::shared_ptr<StoreAdapter> store)
      : store_(std::move(store)) {}

  // Throws if an open group from Adopt has lost a rank. Its survivors then
  // regroup, and will not come to a group that is being created.
  static void CheckAdoptedGroups();

  // Works like handle(), but returns null if the group is closed.
  std::shared_ptr<tandem_group> handle_or_null() const;

  const pid_t creator_ = getpid();
  const std::shared_ptr<StoreAdapter> store_;  // Null if it is adopted.
  mutable std::mutex mutex_;
  std::shared_ptr<tandem_group> handle_;  // Null once the group is closed.
};

}  // namespace tandem::pytorch

#endif  // TANDEM_INTEGRATIONS_PYTORCH_NATIVE_BACKEND_GROUP_H_
