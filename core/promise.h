// Future and Promise. Include tandem/core/future.h, which adds joins and
// Stream.

#ifndef TANDEM_CORE_PROMISE_H_
#define TANDEM_CORE_PROMISE_H_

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

// What a Future<T> ends in.
template <typename T>
using Result =
    std::conditional_t<std::is_void_v<T>, absl::Status, absl::StatusOr<T>>;

namespace internal {

template <typename T>
struct ValueState : FutureState {
  std::optional<T> value;
};
template <>
struct ValueState<void> : FutureState {};

// The T of the Future<T> that stands for a callback returning R.
template <typename R>
struct Unwrap : std::type_identity<R> {};
template <>
struct Unwrap<absl::Status> : std::type_identity<void> {};
template <typename T>
struct Unwrap<absl::StatusOr<T>> : std::type_identity<T> {};
template <typename T>
struct Unwrap<Future<T>> : std::type_identity<T> {};

// Calls `function` with the value in `result`; a Status has none.
template <typename F>
auto CallWithValue(F& function, const absl::Status& /*result*/) {
  return function();
}
template <typename F, typename T>
auto CallWithValue(F& function, const absl::StatusOr<T>& result) {
  return function(*result);
}

void OrderStreamAfter(const Stream& stream, const Ref<FutureState>& state);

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
// A copyable, thread-safe handle. T is void or copyable.
template <typename T>
class Future {
 public:
  // A future that has succeeded.
  Future()
    requires std::is_void_v<T>
  = default;

  // A future that is final from the start.
  explicit Future(Result<T> result) {
    if (std::is_void_v<T> && result.ok()) return;
    Promise<T> promise;
    *this = promise.future();
    promise.Set(std::move(result));
  }

  // For work that implements its own state.
  static Future FromState(Ref<internal::ValueState<T>> state) {
    return Future(std::in_place, std::move(state));
  }

  // Blocks until the future is final. The library's own work always ends, since
  // it has a deadline.
  Result<T> Wait() const {
    if (state_) state_->Await(Deadline::Never());
    return result();
  }

  // Returns whether the future is final within `timeout`. Giving up cancels
  // nothing.
  bool WaitFor(absl::Duration timeout) const {
    return !state_ || state_->Await(Deadline::After(timeout));
  }

  bool IsReady() const {
    if (state_ && !state_->IsFinal()) state_->Poll();
    return !state_ || state_->IsFinal();
  }

  // Whether the future is known to have failed. Unlike IsReady, it does nothing
  // to find out.
  bool HasFailed() const {
    return state_ && state_->IsFinal() && !state_->status().ok();
  }

  // Orders the work queued on `stream` from now on after this future, whether
  // it succeeds or not. The CPU's stream has no queue, so there this blocks.
  void WaitOn(const Stream& stream) const {
    if (state_) internal::OrderStreamAfter(stream, state_);
  }

  // Calls `callback(const Result<T>&)` once this future is final.
  //
  // The callback returns void, Status, U, StatusOr<U> or Future<U>, and the
  // future returned here ends in that; or in an error, if the callback throws.
  template <typename F>
  auto OnReady(F callback) const {
    using Returned = std::invoke_result_t<F&, const Result<T>&>;
    Promise<typename internal::Unwrap<Returned>::type> promise;
    auto future = promise.future();
    WhenFinal([callback = std::move(callback),
               promise = std::move(promise)](const Result<T>& result) mutable {
      promise.SetWith([&] { return callback(result); });
    });
    return future;
  }

  // As OnReady, but only on success and with the value alone: `callback(const
  // T&)`, or `callback()` for void. An error passes on to the future returned.
  template <typename F>
  auto Then(F callback) const {
    using Returned = decltype(internal::CallWithValue(callback, result()));
    Promise<typename internal::Unwrap<Returned>::type> promise;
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

  // As above, with the callback run by `executor`, which must outlive it.
  template <typename F>
  auto OnReady(Executor& executor, F callback) const {
    return Relay(executor, [&](const Future& relay) {
      return relay.OnReady(std::move(callback));
    });
  }
  template <typename F>
  auto Then(Executor& executor, F callback) const {
    return Relay(executor, [&](const Future& relay) {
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

  // Requires that the future is final.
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

  template <typename F>
  void WhenFinal(F callback) const {
    if (!state_) return callback(result());
    state_->AddCallback(
        [self = *this, callback = std::move(callback)]() mutable {
          callback(self.result());
        });
  }

  // Lets `attach` add a callback to a copy of this future that `executor`
  // finalises. It is attached first, so it cannot run anywhere else.
  template <typename F>
  auto Relay(Executor& executor, F attach) const {
    Promise<T> relay;
    auto future = attach(relay.future());
    WhenFinal(
        [&executor, relay = std::move(relay)](const Result<T>& result) mutable {
          executor.Execute([relay = std::move(relay), result]() mutable {
            relay.Set(result);
          });
        });
    return future;
  }

  Ref<internal::ValueState<T>>
      state_;  // Null stands for success with no value.
};

// The right to finalise a Future. Dropping it unused fails the future with
// Cancelled, so no waiter is left behind.
//
// Move-only and thread-compatible.
template <typename T>
class Promise {
 public:
  Promise()
      : future_(Future<T>::FromState(MakeRef<internal::ValueState<T>>())) {}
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

  // Finalises the future with what `function()` returns or throws. If it
  // returns a Future, this promise is moved from and follows that one.
  template <typename F>
  void SetWith(F function) {
    using Returned = std::invoke_result_t<F&>;
    try {
      if constexpr (std::is_void_v<Returned>) {
        function();
        Set();
      } else if constexpr (std::is_same_v<Returned, Future<T>>) {
        function().WhenFinal(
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
