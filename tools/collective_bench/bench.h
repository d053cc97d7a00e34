#ifndef TANDEM_TOOLS_COLLECTIVE_BENCH_BENCH_H_
#define TANDEM_TOOLS_COLLECTIVE_BENCH_BENCH_H_

#include <functional>

#include "absl/status/statusor.h"
#include "tandem/c10d/backend.h"

namespace tandem::bench {

// Runs the whole collective benchmark, as the body of a main(), and returns the
// exit code. It parses the flags, starts the ranks unless a launcher has, and
// prints the latency and bandwidth for each size.
//
// `choose_backend` is called in each process, once the flags have been parsed.
int RunCollectiveBench(
    int argc, char** argv,
    const std::function<absl::StatusOr<c10d::BackendFactory>()>&
        choose_backend);

}  // namespace tandem::bench

#endif  // TANDEM_TOOLS_COLLECTIVE_BENCH_BENCH_H_
