// Future and Promise. Most code should include tandem/core/future.h instead,
// which adds Stream and the functions that join futures.

#ifndef TANDEM_CORE_PROMISE_H_
#define TANDEM_CORE_PROMISE_H_

#include <memory>
#include <optional>
#include <type_traits>
#include <utility>

#include "absl/status/status.h"
#include "absl/status/statusor.h"
#include "absl/time/time.h"
#include "tandem/core/executor.h"
#include "tandem/core/future_state.h"
#include "tandem/core/ref.h"
#include "tandem/core/status.h"

namespace tandem {

class Stream;
template <typename T = void>
class Future;
template <typename T = void>
class Promise;

// The result of a Future<T>: a Status if T is void, and otherwise a
// StatusOr<T>.
template <typename T>
using Result =
    std::conditional_t<std::is_void_v<T>, absl::Status, absl::StatusOr<T>>;

namespace internal {

// The state of a Future<T>. `value` is set just before the state becomes final
// with OK.
template <typename T>
struct ValueState : FutureState {
  std::optional<T> value;
};
template <>
struct ValueState<void> : FutureState {};

// Maps the return type of a callback to the T of the Future<T> that holds its
// result, by removing a Status, StatusOr or Future around the value.
template <typename R>
struct Unwrap : std::type_identity<R> {};
template <>
struct Unwrap<absl::Status> : std::type_identity<void> {};
template <typename T>
struct Unwrap<absl::StatusOr<T>> : std::type_identity<T> {};
template <typename T>
struct Unwrap<Future<T>> : std::type_identity<T> {};

// Calls `function` with the value in `result`, or with no argument if `result`
// is a plain Status.
template <typename F>
auto CallWithValue(F& function, const absl::Status& /*result*/) {
  return function();
}
template <typename F, typename T>
auto CallWithValue(F& function, const absl::StatusOr<T>& result) {
  return function(*result);
}

// Implements Future::WaitOn. It is out of line because Stream is incomplete
// here.
void OrderStreamAfter(const Stream& stream, const Ref<FutureState>& state);

// Returns a pending state with FutureState::awaits_library set as given.
template <typename T>
Ref<ValueState<T>> NewState(bool awaits_library) {
  Ref<ValueState<T>> state = MakeRef<ValueState<T>>();
  state->set_awaits_library(awaits_library);
  return state;
}

}  // namespace internal

// The result of work that may still be going on: a T, or an error.
//
// A Future becomes final once, whether or not anyone waits for it. From then on
// the work does not touch its buffers.
//
// Callbacks run on the thread that finalises the future, or on the calling
// thread if it is final already. Work that the library finalises runs them on
// threads kept for the purpose, in no fixed order. They may block, and may wait
// for other futures.
//
// In a child made by fork, a future that was pending at the fork fails with
// FailedPrecondition when it is first waited for, polled or given a callback.
//
// A copyable, thread-safe handle. T is void or copyable.
template <typename T>
class Future {
 public:
  // Makes a future that has already succeeded.
  Future()
    requires std::is_void_v<T>
  = default;

  // Makes a future that is final from the start.
  explicit Future(Result<T> result) {
    if (std::is_void_v<T> && result.ok()) return;
    Promise<T> promise;
    *this = promise.future();
    promise.Set(std::move(result));
  }

  // Makes the future of work that implements its own state; see FutureState.
  static Future FromState(Ref<internal::ValueState<T>> state) {
    return Future(std::in_place, std::move(state));
  }

  // Returns that state, for the library's own use. It is null in a Future<>
  // that had succeeded from the start.
  const Ref<internal::ValueState<T>>& state() const { return state_; }

  // Blocks until the future is final, and returns its result. The library's own
  // work always ends, since it has a deadline.
  Result<T> Wait() const {
    if (state_) state_->Await(Deadline::Never());
    return result();
  }

  // Blocks for at most `timeout`, and returns whether the future is final.
  // Giving up cancels nothing.
  bool WaitFor(absl::Duration timeout) const {
    return !state_ || state_->Await(Deadline::After(timeout));
  }

  // Returns whether the future is final, after advancing its work as far as
  // that goes without waiting.
  bool IsReady() const {
    if (state_ && !state_->IsFinal() && !state_->FailIfInherited()) {
      state_->Poll();
    }
    return !state_ || state_->IsFinal();
  }

  // Returns whether the future is already known to have failed. Unlike IsReady,
  // this does not advance or poll the work.
  bool HasFailed() const {
    return state_ && state_->IsFinal() && !state_->status().ok();
  }

  // Makes the work queued on `stream` from now on wait until this future is
  // final, whether it succeeds or not. The CPU's stream has no queue, so with
  // that stream this call blocks. With a GPU's stream it blocks until the work
  // has been queued on the GPU, or has ended: see docs/guides/devices.md.
  void WaitOn(const Stream& stream) const {
    if (state_) internal::OrderStreamAfter(stream, state_);
  }

  // Calls `callback(const Result<T>&)` once this future is final, and returns a
  // future of the callback's result.
  //
  // The callback may return void or Status, which give a Future<>; or U,
  // StatusOr<U> or Future<U>, which give a Future<U>. If the callback throws,
  // the returned future fails.
  template <typename F>
  auto OnReady(F callback) const {
    using Returned = std::invoke_result_t<F&, const Result<T>&>;
    auto promise = NewDependent<typename internal::Unwrap<Returned>::type>();
    auto future = promise.future();
    WhenFinal([callback = std::move(callback),
               promise = std::move(promise)](const Result<T>& result) mutable {
      promise.SetWith([&] { return callback(result); });
    });
    return future;
  }

  // Works like OnReady, but calls the callback only on success and with the
  // value alone: `callback(const T&)`, or `callback()` if T is void. An error
  // passes on to the returned future.
  template <typename F>
  auto Then(F callback) const {
    using Returned = decltype(internal::CallWithValue(callback, result()));
    auto promise = NewDependent<typename internal::Unwrap<Returned>::type>();
    auto future = promise.future();
    WhenFinal([callback = std::move(callback),
               promise = std::move(promise)](const Result<T>& result) mutable {
      if (result.ok()) {
        promise.SetWith(
            [&] { return internal::CallWithValue(callback, result); });
      } else {
        promise.Set(StatusOf(result));
      }
    });
    return future;
  }

  // These overloads of OnReady and Then run the callback on `executor`, which
  // must outlive the callback. If the executor cannot get a thread, they act as
  // the plain overloads would on a future that had failed with that error.
  template <typename F>
  auto OnReady(Executor& executor, F callback) const {
    return AttachOnExecutor(executor, [&](const Future& relay) {
      return relay.OnReady(std::move(callback));
    });
  }
  template <typename F>
  auto Then(Executor& executor, F callback) const {
    return AttachOnExecutor(executor, [&](const Future& relay) {
      return relay.Then(std::move(callback));
    });
  }

 private:
  friend class Promise<T>;

  Future(std::in_place_t, Ref<internal::ValueState<T>> state)
      : state_(std::move(state)) {}

  static absl::Status StatusOf(const Result<T>& result) {
    if constexpr (std::is_void_v<T>) {
      return result;
    } else {
      return result.status();
    }
  }

  bool awaits_library() const { return state_ && state_->awaits_library(); }

  // Returns a promise for a result that depends on this future's.
  template <typename U>
  Promise<U> NewDependent() const {
    return Promise<U>(internal::NewState<U>(awaits_library()));
  }

  // Returns a copy of the result. Requires that the future is final.
  Result<T> result() const {
    if constexpr (std::is_void_v<T>) {
      return state_ ? state_->status() : absl::OkStatus();
    } else {
      if (!state_) {
        return absl::FailedPreconditionError("this Future was moved from");
      }
      if (!state_->status().ok()) return state_->status();
      return *state_->value;
    }
  }

  // Calls `callback(const Result<T>&)` once this future is final. Unlike
  // OnReady, this makes no future of the callback's result.
  template <typename F>
  void WhenFinal(F callback) const {
    if (!state_) return callback(result());
    state_->AddCallback(
        [self = *this, callback = std::move(callback)]() mutable {
          callback(self.result());
        });
  }

  // Makes a relay: a second future that gets this one's result in a task on
  // `executor`. Calls `attach(relay)` to add a callback to it, and returns what
  // `attach` does. The callback is added before the relay can become final, so
  // it runs on `executor` and never directly on the calling thread.
  template <typename F>
  auto AttachOnExecutor(Executor& executor, F attach) const {
    auto relay = std::make_shared<Promise<T>>(NewDependent<T>());
    auto future = attach(relay->future());
    WhenFinal([&executor, relay = std::move(relay)](const Result<T>& result) {
      Task task = [relay, result] { relay->Set(result); };
      const absl::Status queued = executor.TryExecute(task);
      if (!queued.ok()) relay->Set(queued);
    });
    return future;
  }

  // Null stands for success with no value, which thus needs no allocation.
  Ref<internal::ValueState<T>> state_;
};

// The producer's side of a Future: it sets the result. Dropping or overwriting
// a promise that has set none fails the future with Cancelled, so no waiter is
// left hanging.
//
// Move-only and thread-compatible.
template <typename T>
class Promise {
 public:
  Promise() : Promise(MakeRef<internal::ValueState<T>>()) {}

  // Makes a promise that finalises `state`, for the library's own use.
  explicit Promise(Ref<internal::ValueState<T>> state)
      : future_(Future<T>::FromState(std::move(state))) {}

  Promise(Promise&&) noexcept = default;
  Promise& operator=(Promise&& other) noexcept {
    const Promise replaced = std::move(*this);
    future_ = std::move(other.future_);
    return *this;
  }
  ~Promise() {
    if (IsPending()) {
      Set(absl::CancelledError("the promise was dropped without a result"));
    }
  }

  Future<T> future() const { return future_; }

  // Finalises the future and runs its callbacks. Only the first call counts.
  void Set(Result<T> result) {
    if (!IsPending()) return;
    // A waiter or callback may destroy this promise as soon as it is final.
    const Ref<internal::ValueState<T>> state = future_.state_;
    if constexpr (std::is_void_v<T>) {
      state->Finalize(std::move(result));
    } else if (result.ok()) {
      state->value.emplace(*std::move(result));
      state->Finalize(absl::OkStatus());
    } else {
      state->Finalize(std::move(result).status());
    }
  }

  void Set()
    requires std::is_void_v<T>
  {
    Set(absl::OkStatus());
  }

  // Finalises the future with what `function()` returns or throws. If the
  // function returns a Future, this promise is moved into a callback of that
  // future, and takes its result when it has one.
  template <typename F>
  void SetWith(F function) {
    using Returned = std::invoke_result_t<F&>;
    try {
      if constexpr (std::is_void_v<Returned>) {
        function();
        Set();
      } else if constexpr (std::is_same_v<Returned, Future<T>>) {
        const Future<T> inner = function();
        // From now on, the result depends on `inner` alone.
        if (future_.state_) {
          future_.state_->set_awaits_library(inner.awaits_library());
        }
        inner.WhenFinal(
            [self = std::move(*this)](const Result<T>& result) mutable {
              self.Set(result);
            });
      } else {
        Set(function());
      }
    } catch (...) {
      Set(CurrentExceptionAsStatus());
    }
  }

 private:
  bool IsPending() const {
    return future_.state_ && !future_.state_->IsFinal();
  }

  Future<T> future_;
};

}  // namespace tandem

#endif  // TANDEM_CORE_PROMISE_H_
