#ifndef TANDEM_C10D_STORE_MEMORY_STORE_H_
#define TANDEM_C10D_STORE_MEMORY_STORE_H_

#include "absl/time/time.h"
#include "tandem/c10d/store/wire_store.h"  // IWYU pragma: export

namespace tandem::c10d {

// A store kept in memory, for the threads of one process.
//
// Thread-safe.
class MemoryStore final : public WireStore {
 public:
  // `timeout` applies to each call that is given no timeout of its own.
  explicit MemoryStore(absl::Duration timeout = absl::Minutes(5));
};

}  // namespace tandem::c10d

#endif  // TANDEM_C10D_STORE_MEMORY_STORE_H_
