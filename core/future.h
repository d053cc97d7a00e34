// Future and Promise, executors, and ways to join several futures into one.

#ifndef TANDEM_CORE_FUTURE_H_
#define TANDEM_CORE_FUTURE_H_

#include <vector>

#include "absl/types/span.h"
#include "tandem/core/device.h"    // IWYU pragma: export
#include "tandem/core/executor.h"  // IWYU pragma: export
#include "tandem/core/promise.h"   // IWYU pragma: export

namespace tandem {

// Is final once all of `futures` are, so their buffers are then free. Has the
// error of the first in the list that failed.
Future<> JoinAll(absl::Span<const Future<>> futures);

// Succeeds once all of `futures` have, and fails as soon as one does, while the
// others may still be running.
Future<> JoinFailFast(absl::Span<const Future<>> futures);

// As JoinFailFast, with the values in the order of `futures`.
template <typename T>
Future<std::vector<T>> Collect(std::vector<Future<T>> futures) {
  std::vector<Future<>> ends;
  ends.reserve(futures.size());
  for (const Future<T>& future : futures) {
    ends.push_back(future.Then([](const T&) {}));
  }
  return JoinFailFast(ends).Then([futures = std::move(futures)] {
    std::vector<T> values;
    values.reserve(futures.size());
    for (const Future<T>& future : futures) values.push_back(*future.Wait());
    return values;
  });
}

}  // namespace tandem

#endif  // TANDEM_CORE_FUTURE_H_
