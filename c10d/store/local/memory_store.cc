// Implements c10d/store/memory_store.h, as a WireStore whose requests are
// answered by a LocalTable with no Journal.

#include "tandem/c10d/store/memory_store.h"

#include "tandem/c10d/store/local/local_table.h"

namespace tandem::c10d {

MemoryStore::MemoryStore(absl::Duration timeout)
    : WireStore("in memory", timeout,
                LocalTable::NewConnectionPool(std::make_shared<LocalTable>())) {
}

}  // namespace tandem::c10d
