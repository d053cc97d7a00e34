// Store::Barrier on a server that has no BARRIER opcode, such as PyTorch
// 2.11's.
//
// The fallback is only for such a server. On any other, its ADD to the counter
// would release the clients that wait in a BARRIER, PyTorch's among them.

#ifndef TANDEM_C10D_STORE_CLIENT_BARRIER_FALLBACK_H_
#define TANDEM_C10D_STORE_CLIENT_BARRIER_FALLBACK_H_

#include <cstdint>
#include <string>

#include "absl/status/statusor.h"
#include "tandem/c10d/store/client/connection.h"
#include "tandem/c10d/store/client/connection_pool.h"
#include "tandem/core/deadline.h"

namespace tandem::c10d {

// Returns whether the server answers a PING and then hangs up on a valid
// BARRIER. The protocol has no other way to ask which opcodes a server has.
bool HangsUpOnBarrier(ConnectionPool& pool, Deadline deadline);

// Adds 1 to the counter at `key`, which is a key as it is on the wire, and
// blocks until the counter has reached `size`. Returns false if `deadline`
// passes first. Uses only ADD, SET and WAIT.
absl::StatusOr<bool> BarrierWithoutOpcode(StoreConnection& connection,
                                          const std::string& key, int64_t size,
                                          Deadline deadline);

}  // namespace tandem::c10d

#endif  // TANDEM_C10D_STORE_CLIENT_BARRIER_FALLBACK_H_
