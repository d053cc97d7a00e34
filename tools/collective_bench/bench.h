#ifndef TANDEM_TOOLS_COLLECTIVE_BENCH_BENCH_H_
#define TANDEM_TOOLS_COLLECTIVE_BENCH_BENCH_H_

#include <functional>

#include "absl/status/statusor.h"
#include "tandem/c10d/backend.h"

namespace tandem::bench {

// The whole of a main() that times collectives. `choose_backend` is called in
// each rank once the flags are parsed.
int RunCollectiveBench(
    int argc, char** argv,
    const std::function<absl::StatusOr<c10d::BackendFactory>()>&
        choose_backend);

}  // namespace tandem::bench

#endif  // TANDEM_TOOLS_COLLECTIVE_BENCH_BENCH_H_
