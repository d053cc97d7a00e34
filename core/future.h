// The header to include for asynchronous work. It exports Future, Promise,
// executors and streams, and adds ways to join several futures into one.

#ifndef TANDEM_CORE_FUTURE_H_
#define TANDEM_CORE_FUTURE_H_

#include <vector>

#include "absl/types/span.h"
#include "tandem/core/device.h"    // IWYU pragma: export
#include "tandem/core/executor.h"  // IWYU pragma: export
#include "tandem/core/promise.h"   // IWYU pragma: export

namespace tandem {

// Returns a future that becomes final once all of `futures` have, so that none
// of their work still touches its buffers. If any failed, the result has the
// error of the first such future in the list.
Future<> JoinAll(absl::Span<const Future<>> futures);

// Returns a future that succeeds once all of `futures` have. It fails as soon
// as one of them does, while the others may still be running.
Future<> JoinFailFast(absl::Span<const Future<>> futures);

// Returns a future of the values of `futures`, in their order. Like
// JoinFailFast, it fails as soon as one of them does.
template <typename T>
Future<std::vector<T>> Collect(std::vector<Future<T>> futures) {
  std::vector<Future<>> completions;
  completions.reserve(futures.size());
  for (const Future<T>& future : futures) {
    completions.push_back(future.Then([](const T&) {}));
  }
  return JoinFailFast(completions).Then([futures = std::move(futures)] {
    std::vector<T> values;
    values.reserve(futures.size());
    for (const Future<T>& future : futures) values.push_back(*future.Wait());
    return values;
  });
}

}  // namespace tandem

#endif  // TANDEM_CORE_FUTURE_H_
