// Implements the functions of core/future.h that join several futures into one.

#include "tandem/core/future.h"

#include <atomic>
#include <memory>

namespace tandem {
namespace {

// Returns a future that succeeds once all of `futures` are final. With
// `fail_fast`, it fails at the first error instead; without, it ignores errors.
Future<> JoinFutures(absl::Span<const Future<>> futures, bool fail_fast) {
  // Shared by the callbacks. The first one to set `decided` sets the promise.
  struct Join {
    std::atomic<size_t> pending;
    std::atomic<bool> decided = false;
    Promise<> promise;
  };
  if (futures.empty()) return {};
  const auto join = std::make_shared<Join>();
  join->pending = futures.size();
  for (const Future<>& future : futures) {
    future.OnReady([join, fail_fast](const absl::Status& status) {
      const absl::Status outcome = fail_fast ? status : absl::OkStatus();
      const bool decides = !outcome.ok() || join->pending.fetch_sub(1) == 1;
      if (decides && !join->decided.exchange(true)) join->promise.Set(outcome);
    });
  }
  return join->promise.future();
}

}  // namespace

Future<> JoinAll(absl::Span<const Future<>> futures) {
  return JoinFutures(futures, /*fail_fast=*/false)
      .Then([futures = std::vector(futures.begin(), futures.end())] {
        absl::Status first_error;
        for (const Future<>& future : futures) {
          first_error.Update(future.Wait());
        }
        return first_error;
      });
}

Future<> JoinFailFast(absl::Span<const Future<>> futures) {
  return JoinFutures(futures, /*fail_fast=*/true);
}

}  // namespace tandem
