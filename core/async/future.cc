// Implements the functions of core/future.h that join several futures into one.

#include "tandem/core/future.h"

#include <algorithm>
#include <atomic>
#include <memory>
#include <set>
#include <utility>

#include "tandem/core/threading/mutex.h"

namespace tandem {
namespace {

// Returns whether FutureState::awaits_library holds for any of `futures`.
bool AnyAwaitsLibrary(absl::Span<const Future<>> futures) {
  return std::ranges::any_of(futures, [](const Future<>& future) {
    return future.state() && future.state()->awaits_library();
  });
}

// The state of JoinAll's future. A GPU's stream waits for it by waiting for
// each of its parts, so the host need not wait for any of them to end.
//
// Thread-safe.
class JoinAllState final : public internal::ValueState<void> {
 public:
  explicit JoinAllState(absl::Span<const Future<>> parts)
      : parts_(parts.begin(), parts.end()), pending_(parts.size()) {
    set_awaits_library(AnyAwaitsLibrary(parts));
  }

  // Notes that a part is final, and finalises this state after the last.
  void CountPart() {
    if (pending_.fetch_sub(1) > 1) return;
    std::vector<Future<>> parts;
    {
      const MutexLock lock(mutex_);
      parts.swap(parts_);
    }
    absl::Status first_error;
    for (const Future<>& part : parts) first_error.Update(part.Wait());
    Finalize(std::move(first_error));
  }

  bool OrderOnDevice(const Stream& stream) override {
    if (stream.device().kind() != DeviceKind::kCuda) return false;
    // Joins may nest to any depth and share parts, so walk them with a loop,
    // and visit each once.
    std::vector<Future<>> found = CopyParts();
    std::set<const FutureState*> visited;
    // These wait last. The stream may then hold up the GPU until the caller
    // acts, while the wait for another part may block the caller.
    std::vector<Future<>> programs_own;
    for (size_t next = 0; next < found.size(); ++next) {
      FutureState* const part = found[next].state().get();
      if (part == nullptr || part->IsFinal() || !visited.insert(part).second) {
        continue;
      }
      const bool awaits_library = part->awaits_library();
      if (auto* const join = dynamic_cast<JoinAllState*>(part)) {
        std::ranges::move(join->CopyParts(), std::back_inserter(found));
      } else if (awaits_library) {
        found[next].WaitOn(stream);
      } else {
        programs_own.push_back(found[next]);
      }
    }
    for (const Future<>& part : programs_own) part.WaitOn(stream);
    return true;
  }

 private:
  std::vector<Future<>> CopyParts() {
    const MutexLock lock(mutex_);
    return parts_;
  }

  Mutex mutex_;
  std::vector<Future<>> parts_ ABSL_GUARDED_BY(mutex_);  // Until all are final.
  std::atomic<size_t> pending_;
};

}  // namespace

Future<> JoinAll(absl::Span<const Future<>> futures) {
  if (futures.empty()) return {};
  const auto join = MakeRef<JoinAllState>(futures);
  for (const Future<>& future : futures) {
    if (future.state()) {
      future.state()->AddCallback([join] { join->CountPart(); });
    } else {
      join->CountPart();
    }
  }
  return Future<>::FromState(join);
}

Future<> JoinFailFast(absl::Span<const Future<>> futures) {
  // Shared by the callbacks. The first one to set `decided` sets the promise.
  struct Join {
    Promise<> promise;
    std::atomic<size_t> pending;
    std::atomic<bool> decided = false;
  };
  if (futures.empty()) return {};
  const auto join = std::make_shared<Join>(
      Promise<>(internal::NewState<void>(AnyAwaitsLibrary(futures))),
      futures.size());
  for (const Future<>& future : futures) {
    future.OnReady([join](const absl::Status& status) {
      const bool decides = !status.ok() || join->pending.fetch_sub(1) == 1;
      if (decides && !join->decided.exchange(true)) join->promise.Set(status);
    });
  }
  return join->promise.future();
}

}  // namespace tandem
