// The fast path of Prepare (request.h), for a host backend.
//
// A request is plain if it is valid, has no stream and no counts, and its input
// and its output are each at most one contiguous CPU tensor. If it has two
// tensors, they must not overlap. Such a request needs no packing and no event.
// Recognising it takes a few comparisons, whereas the loops and Statuses of the
// full checks would take a third of a small allreduce's time.

#ifndef TANDEM_C10D_SCHEDULE_PLAIN_REQUEST_H_
#define TANDEM_C10D_SCHEDULE_PLAIN_REQUEST_H_

#include "tandem/c10d/schedule/request.h"

namespace tandem::c10d {

// If `request` is plain, overwrites `call` with it and returns true. Otherwise
// it returns false, and the full checks name any error. `call` must be as
// Prepare requires.
//
// It takes no reference to the tensors. If the operation is to outlast the
// issuing call, the caller must do that with KeepPlainTensorsAlive.
bool TryPreparePlain(const Request& request, PreparedCall& call);

// Adds the tensors of a plain `request` to the buffers of `call`.
void KeepPlainTensorsAlive(const Request& request, PreparedCall& call);

}  // namespace tandem::c10d

#endif  // TANDEM_C10D_SCHEDULE_PLAIN_REQUEST_H_
