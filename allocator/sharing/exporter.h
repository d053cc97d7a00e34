#ifndef TANDEM_ALLOCATOR_SHARING_EXPORTER_H_
#define TANDEM_ALLOCATOR_SHARING_EXPORTER_H_

#include <memory>

#include "absl/status/statusor.h"
#include "tandem/allocator/sharing.h"
#include "tandem/core/backing.h"
#include "tandem/core/storage.h"
#include "tandem/core/threading/mutex.h"

namespace tandem::allocator {

// Offers the blocks of one backing to other processes, and holds each for as
// long as anyone has it. It has a socket and a thread only while there is an
// offer or an importer.
//
// Thread-safe.
class Exporter {
 public:
  // `backing` outlives this, and its blocks.
  explicit Exporter(Backing& backing) : backing_(backing) {}

  bool can_share() const { return backing_.share_unit() != 0; }

  // Requires can_share(), and a whole block of the backing.
  absl::StatusOr<Offer> Export(const Storage& block);

 private:
  class Server;

  Backing& backing_;
  Mutex mutex_;
  std::weak_ptr<Server> server_ ABSL_GUARDED_BY(mutex_);
};

}  // namespace tandem::allocator

#endif  // TANDEM_ALLOCATOR_SHARING_EXPORTER_H_
