#ifndef TANDEM_C10D_GLOO_BACKEND_LINKS_H_
#define TANDEM_C10D_GLOO_BACKEND_LINKS_H_

#include <atomic>
#include <cstddef>
#include <vector>

#include "tandem/c10d/event_count.h"
#include "tandem/c10d/gloo/backend/transport.h"
#include "tandem/c10d/matching/message_matcher.h"
#include "tandem/core/executor.h"
#include "tandem/core/status.h"
#include "tandem/core/threading/mutex.h"

namespace tandem::c10d::gloo {

// Links on which each call is one of Gloo's messages. Gloo can only be waited
// for, and one buffer at a time, so each link in use takes a thread.
//
// Thread-compatible.
class ThreadedLinks final : public Links {
 public:
  // `threads` has two for each peer. The rest outlive its tasks.
  ThreadedLinks(Transport& transport, Executor& threads,
                EventCount& event_count, int ranks)
      : transport_(transport),
        threads_(threads),
        event_count_(event_count),
        states_(size_t{2} * ranks) {}

  size_t Write(int peer, Bytes bytes) override {
    return Move(peer, bytes, true);
  }
  size_t Read(int peer, Bytes bytes) override {
    return Move(peer, bytes, false);
  }
  bool HasEnded(int peer, bool sends) const override {
    return states_[IndexOf(peer, sends)].load() == State::kBroken;
  }

  // Returns why a link could not get a thread or memory, or OK. Such a link
  // never moves again. Thread-safe.
  absl::Status error() const {
    const MutexLock lock(mutex_);
    return error_;
  }

 private:
  enum class State { kIdle, kBusy, kDone, kBroken };

  static size_t IndexOf(size_t peer, bool sends) {
    return 2 * peer + (sends ? 1 : 0);
  }

  size_t Move(int peer, Bytes bytes, bool sends) {
    std::atomic<State>& state = states_[IndexOf(peer, sends)];
    const State seen = state.load();
    if (seen == State::kDone) {
      state.store(State::kIdle);
      return bytes.size();
    }
    if (seen != State::kIdle) return 0;
    state.store(State::kBusy);
    Task task = [this, &state, peer, bytes, sends] {
      constexpr auto kSlot = Transport::Slot::kLink;
      try {
        const bool moved =
            transport_.Await(sends ? transport_.Send(peer, kSlot, bytes)
                                   : transport_.Receive(peer, kSlot, bytes));
        state.store(moved ? State::kDone : State::kBroken);
      } catch (...) {
        KeepError(CurrentExceptionAsStatus());
      }
      event_count_.NotifyAll();
    };
    KeepError(threads_.TryExecute(task));
    return 0;
  }

  void KeepError(const absl::Status& status) {
    if (status.ok()) return;
    const MutexLock lock(mutex_);
    error_.Update(status);
  }

  Transport& transport_;
  Executor& threads_;
  EventCount& event_count_;
  std::vector<std::atomic<State>> states_;
  mutable Mutex mutex_;
  absl::Status error_ ABSL_GUARDED_BY(mutex_);
};

}  // namespace tandem::c10d::gloo

#endif  // TANDEM_C10D_GLOO_BACKEND_LINKS_H_
