// Making calls, and referring to values on other workers.

#ifndef TANDEM_C10D_RPC_CLIENT_H_
#define TANDEM_C10D_RPC_CLIENT_H_

#include <memory>
#include <string>
#include <string_view>
#include <type_traits>
#include <utility>
#include <vector>

#include "tandem/c10d/rpc/codec.h"   // IWYU pragma: export
#include "tandem/c10d/rpc/router.h"  // IWYU pragma: export
#include "tandem/core/future.h"      // IWYU pragma: export

namespace tandem::c10d::rpc {

template <typename T>
class Remote;

namespace internal {

template <typename R, typename... Args>
const std::string& SignatureOf() {
  static const std::string& signature =
      *new std::string("(" + NamesOf<Args...>() + ") -> " + Codec<R>::Name());
  return signature;
}

template <typename T>
concept HasCodec = requires { Codec<T>::Name(); };

template <typename T>
std::string NameOfKept() {
  if constexpr (HasCodec<T>) {
    return Codec<T>::Name();
  } else {
    return typeid(T).name();
  }
}

template <typename R>
Result<R> ReadResult(absl::StatusOr<Reader>& reply) {
  TANDEM_RETURN_IF_ERROR(reply.status());
  if constexpr (std::is_void_v<R>) {
    return reply->Finish();
  } else {
    R value = {};
    reply->Read(value);
    TANDEM_RETURN_IF_ERROR(Annotate(reply->Finish(), "the reply"));
    return value;
  }
}

}  // namespace internal

// The calling half of an Agent. After that has shut down, its calls fail.
//
// A copyable, thread-safe handle.
class Client {
 public:
  explicit Client(std::shared_ptr<internal::Router> router)
      : router_(std::move(router)) {}

  int rank() const { return router_->rank(); }
  int size() const { return static_cast<int>(names().size()); }
  const std::string& name() const { return names()[rank()]; }

  // By rank.
  const std::vector<std::string>& names() const { return router_->names(); }

  // Runs the function of that name on a worker, which may be this one. The
  // arguments are copied before it returns. Calls may run in any order.
  //
  //   NotFound           there is no such worker or function
  //   InvalidArgument    the types are not the handler's
  //   ResourceExhausted  the request or the reply is too large
  //   Unavailable        the worker has died or shut down: see RanksAtFault
  //   DeadlineExceeded, Cancelled   the handler may still run
  // Any other error is the handler's. Each names the function and the worker.
  template <typename R = void, typename... Args>
  Future<R> Call(const Worker& to, std::string_view function,
                 const Args&... arguments) const {
    return CallWith<R>({}, to, function, arguments...);
  }

  template <typename R = void, typename... Args>
  Future<R> CallWith(const CallOptions& options, const Worker& to,
                     std::string_view function,
                     const Args&... arguments) const {
    Promise<R> promise;
    Future<R> future = promise.future();
    auto complete =
        [promise = std::move(promise)](absl::StatusOr<Reader> reply) mutable {
          promise.SetWith([&] { return internal::ReadResult<R>(reply); });
        };
    router_
        ->Call(options, to, function,
               internal::SignatureOf<R, std::decay_t<const Args>...>(),
               [&](Writer& out) { out.Write(arguments...); },
               {std::move(complete), !internal::BuiltIn<R>})
        .IgnoreError();
    return future;
  }

  // Calls a function that returns nothing, and hears no more of it.
  template <typename... Args>
  absl::Status Notify(const Worker& to, std::string_view function,
                      const Args&... arguments) const {
    return NotifyWith({}, to, function, arguments...);
  }

  template <typename... Args>
  absl::Status NotifyWith(const CallOptions& options, const Worker& to,
                          std::string_view function,
                          const Args&... arguments) const {
    return router_->Call(
        options, to, function,
        internal::SignatureOf<void, std::decay_t<const Args>...>(),
        [&](Writer& out) { out.Write(arguments...); }, {});
  }

  // Makes this worker the owner of `value`, which may have any type. A handler
  // returns the result to leave its value here.
  template <typename T>
  Remote<T> Keep(T value) const {
    internal::Kept kept = {std::make_shared<T>(std::move(value)), &typeid(T),
                           internal::NameOfKept<T>()};
    if constexpr (internal::HasCodec<T>) {
      kept.write = [](Writer& out, const void* held) {
        out.Write(*static_cast<const T*>(held));
      };
    }
    return Remote<T>(router_->Keep(std::move(kept)));
  }

  // For Tandem's own components.
  internal::Router& router() const { return *router_; }

 private:
  std::shared_ptr<internal::Router> router_;
};

// A reference to a value that stays on its owner. Any worker may pass it to any
// other. The value is freed once every holder has let go, died or shut down.
//
// A copyable, thread-safe handle; it does not synchronise access to the value.
template <typename T>
class Remote {
 public:
  // Refers to nothing.
  Remote() = default;

  // Its rank; -1 if there is none.
  int owner() const { return hold_ ? hold_->owner : -1; }

  // The value itself, which only its owner can have.
  absl::StatusOr<std::shared_ptr<T>> Local() const {
    if (hold_ == nullptr || hold_->kept.value == nullptr) {
      return FailedPrecondition(
          "this Remote's owner is rank %d, and not this worker", owner());
    }
    if (*hold_->kept.type != typeid(T)) {
      return InvalidArgument("this Remote's value is a %s, not a %s",
                             hold_->kept.type->name(), typeid(T).name());
    }
    return std::static_pointer_cast<T>(hold_->kept.value);
  }

  // A copy of it.
  Future<T> Fetch(const CallOptions& options = {}) const {
    const std::shared_ptr<internal::Router> router =
        hold_ ? hold_->router.lock() : nullptr;
    if (router == nullptr) {
      return Future<T>(FailedPrecondition(
          "this Remote refers to nothing, or its agent is gone"));
    }
    return Client(router).CallWith<T>(options, owner(), internal::kFetch,
                                      *this);
  }

 private:
  friend class Client;
  friend struct Codec<Remote>;

  explicit Remote(std::shared_ptr<internal::Hold> hold)
      : hold_(std::move(hold)) {}

  std::shared_ptr<internal::Hold> hold_;
};

template <typename T>
struct Codec<Remote<T>> : internal::MadeOf<> {
  static std::string Name() {
    return "remote<" + internal::NameOfKept<T>() + ">";
  }
  static void Write(Writer& out, const Remote<T>& remote) {
    out.WriteReference(remote.hold_);
  }
  static void Read(Reader& in, Remote<T>& remote) {
    remote.hold_ = in.ReadReference();
  }
};

}  // namespace tandem::c10d::rpc

#endif  // TANDEM_C10D_RPC_CLIENT_H_
