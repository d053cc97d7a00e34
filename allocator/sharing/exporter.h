#ifndef TANDEM_ALLOCATOR_SHARING_EXPORTER_H_
#define TANDEM_ALLOCATOR_SHARING_EXPORTER_H_

#include <memory>

#include "absl/status/statusor.h"
#include "tandem/allocator/sharing.h"
#include "tandem/core/backing.h"
#include "tandem/core/storage.h"
#include "tandem/core/threading/mutex.h"

namespace tandem::allocator {

// Offers the blocks of one backing to other processes, by the protocol of
// protocol.h. It keeps each block alive while an Offer or an importer refers to
// it. It has a socket and a thread only while there is an offer or an importer.
//
// Thread-safe.
class Exporter {
 public:
  // `backing` must outlive this object and every exported block.
  explicit Exporter(Backing& backing) : backing_(backing) {}

  // Returns whether the backing's memory can be exported.
  bool can_share() const { return backing_.share_unit() != 0; }

  // Offers `block`, which must be a whole block of the backing, and starts the
  // server if it is not running. Requires can_share().
  absl::StatusOr<Offer> Export(const Storage& block);

 private:
  class Server;

  Backing& backing_;
  Mutex mutex_;
  // The latest server, which may have stopped. Its thread and its offers own
  // it.
  std::weak_ptr<Server> server_ ABSL_GUARDED_BY(mutex_);
};

}  // namespace tandem::allocator

#endif  // TANDEM_ALLOCATOR_SHARING_EXPORTER_H_
