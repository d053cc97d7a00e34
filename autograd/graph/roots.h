#ifndef TANDEM_AUTOGRAD_GRAPH_ROOTS_H_
#define TANDEM_AUTOGRAD_GRAPH_ROOTS_H_

#include <vector>

#include "absl/status/status.h"
#include "absl/types/span.h"
#include "tandem/autograd/backward.h"
#include "tandem/autograd/engine/engine.h"

namespace tandem::autograd {

// Appends to `roots` the engine root of each of `outputs`. It does so even if
// an output is invalid, so that the failed pass can still reach the parameters
// and tell their data-parallel peers. The error then begins with `name`.
absl::Status AddRootsOf(const char* name, absl::Span<const Output> outputs,
                        std::vector<engine::Root>& roots);

}  // namespace tandem::autograd

#endif  // TANDEM_AUTOGRAD_GRAPH_ROOTS_H_
