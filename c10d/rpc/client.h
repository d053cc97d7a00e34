// Client, which makes remote calls, and Remote, a reference to a value that
// stays on the worker that owns it (like PyTorch's RRef).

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

class ClientAccess;

// Returns a function's signature as text, such as "(integer, string) -> real".
// Every request carries it, and the callee compares it with its handler's.
template <typename R, typename... Args>
const std::string& SignatureOf() {
  static const std::string& signature =
      *new std::string("(" + NamesOf<Args...>() + ") -> " + Codec<R>::Name());
  return signature;
}

// Whether values of type T can be sent.
template <typename T>
concept HasCodec = requires { Codec<T>::Name(); };

// Returns the name of T in the signature of a Remote<T>, which need not have a
// codec.
template <typename T>
std::string ValueTypeName() {
  if constexpr (HasCodec<T>) {
    return Codec<T>::Name();
  } else {
    return typeid(T).name();
  }
}

// The state of a call's future. A thread that waits for it first polls for the
// reply itself, which spares a short call the waking of two threads: the I/O
// thread, and then this one.
template <typename R>
class ReplyState final : public ::tandem::internal::ValueState<R> {
 public:
  explicit ReplyState(std::weak_ptr<AgentInterface> agent)
      : agent_(std::move(agent)) {
    this->set_awaits_library(true);
  }

  int callee = -1;  // Set before the future is given out.

 private:
  void Drive(Deadline deadline) override {
    const std::shared_ptr<AgentInterface> agent = agent_.lock();
    if (agent == nullptr) return;
    agent->PollForReply(callee, [&] {
      return this->IsFinal() ||
             (deadline != Deadline::Never() && deadline.Expired());
    });
  }

  const std::weak_ptr<AgentInterface> agent_;
};

// Decodes the result of a call from its reply, or returns the call's error.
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

// The calling half of an Agent. Copy one into a handler that makes calls. It
// may outlive its agent; calls fail once the agent has shut down.
//
// A copyable, thread-safe handle.
class Client {
 public:
  explicit Client(std::shared_ptr<internal::AgentInterface> impl)
      : impl_(std::move(impl)) {}

  // rank() and name() are this worker's, and size() is the number of workers.
  int rank() const { return impl_->rank(); }
  int size() const { return static_cast<int>(names().size()); }
  const std::string& name() const { return names()[rank()]; }

  // Returns the names of all workers, indexed by rank.
  const std::vector<std::string>& names() const { return impl_->names(); }

  // Runs the function registered as `function` on the worker `to`, which may be
  // this one, and returns its result. The arguments are copied before Call
  // returns. Calls may run in any order.
  //
  // Blocks while this worker's unfinished requests to `to` fill
  // AgentOptions::max_backlog_bytes, at most until the call fails.
  //
  // The future's error names the function and the worker:
  //   NotFound           there is no such worker or function
  //   InvalidArgument    the types are not the handler's
  //   ResourceExhausted  the request or the reply is too large, or a worker is
  //                      out of memory or of threads
  //   Unavailable        the worker has died or shut down: see RanksAtFault
  //   DeadlineExceeded   no reply came in time; the handler may still run
  //   Cancelled          the call was cancelled; the handler may still run
  // Any other error is the handler's own.
  template <typename R = void, typename... Args>
  Future<R> Call(const Worker& to, std::string_view function,
                 const Args&... arguments) const {
    return CallWith<R>({}, to, function, arguments...);
  }

  // Makes a call as Call does, with `options` such as a timeout or a stop
  // token.
  template <typename R = void, typename... Args>
  Future<R> CallWith(const CallOptions& options, const Worker& to,
                     std::string_view function,
                     const Args&... arguments) const {
    const auto state = MakeRef<internal::ReplyState<R>>(impl_);
    Promise<R> promise(state);
    Future<R> future = promise.future();
    auto complete =
        [promise = std::move(promise)](absl::StatusOr<Reader> reply) mutable {
          promise.SetWith([&] { return internal::ReadResult<R>(reply); });
        };
    impl_
        ->Call(options, to, function,
               internal::SignatureOf<R, std::decay_t<const Args>...>(),
               [&](Writer& out) { out.Write(arguments...); },
               {std::move(complete), !internal::BuiltIn<R>, &state->callee})
        .IgnoreError();
    return future;
  }

  // Calls a function that returns nothing, without asking for a reply. It may
  // block as Call does. The status says only whether the request could be
  // queued for sending; errors on the callee are not reported.
  template <typename... Args>
  absl::Status Notify(const Worker& to, std::string_view function,
                      const Args&... arguments) const {
    return NotifyWith({}, to, function, arguments...);
  }

  // Sends a request as Notify does, with `options`.
  template <typename... Args>
  absl::Status NotifyWith(const CallOptions& options, const Worker& to,
                          std::string_view function,
                          const Args&... arguments) const {
    return impl_->Call(
        options, to, function,
        internal::SignatureOf<void, std::decay_t<const Args>...>(),
        [&](Writer& out) { out.Write(arguments...); }, {});
  }

  // Makes this worker the owner of `value`, which may have any type, and
  // returns a reference to it. A handler can return the reference, so that the
  // value itself stays on this worker.
  template <typename T>
  Remote<T> Keep(T value) const {
    internal::OwnedValue owned = {std::make_shared<T>(std::move(value)),
                                  &typeid(T), internal::ValueTypeName<T>()};
    if constexpr (internal::HasCodec<T>) {
      owned.write = [](Writer& out, const void* erased) {
        out.Write(*static_cast<const T*>(erased));
      };
    }
    return Remote<T>(impl_->Keep(std::move(owned)));
  }

 private:
  friend class Agent;
  friend class internal::ClientAccess;

  internal::AgentInterface& impl() const { return *impl_; }

  std::shared_ptr<internal::AgentInterface> impl_;
};

namespace internal {

// Reaches the agent behind a Client, for distributed autograd.
class ClientAccess {
 public:
  static AgentInterface& AgentOf(const Client& client) { return client.impl(); }
};

}  // namespace internal

// A reference to a value that stays on its owner, made by Client::Keep. Any
// worker may pass it to any other as an argument or a result. The owner frees
// the value once every worker that holds a reference has dropped it, died or
// shut down.
//
// A copyable, thread-safe handle; it does not synchronise access to the value.
template <typename T>
class Remote {
 public:
  // Creates a Remote that refers to nothing.
  Remote() = default;

  // Returns the owner's rank, or -1 if this refers to nothing.
  int owner() const { return reference_ ? reference_->owner : -1; }

  // Returns the value itself, without copying it. Fails on any worker but the
  // owner.
  absl::StatusOr<std::shared_ptr<T>> Local() const {
    if (reference_ == nullptr || reference_->owned.value == nullptr) {
      return FailedPrecondition(
          "this Remote's owner is rank %d, and not this worker", owner());
    }
    if (*reference_->owned.type != typeid(T)) {
      return InvalidArgument("this Remote's value is a %s, not a %s",
                             reference_->owned.type->name(), typeid(T).name());
    }
    return std::static_pointer_cast<T>(reference_->owned.value);
  }

  // Asks the owner for a copy of the value. T must have a codec.
  Future<T> Fetch(const CallOptions& options = {}) const {
    const std::shared_ptr<internal::AgentInterface> agent =
        reference_ ? reference_->agent.lock() : nullptr;
    if (agent == nullptr) {
      return Future<T>(FailedPrecondition(
          "this Remote refers to nothing, or its agent is gone"));
    }
    return Client(agent).CallWith<T>(options, owner(), internal::kFetch, *this);
  }

 private:
  friend class Client;
  friend struct Codec<Remote>;

  explicit Remote(std::shared_ptr<internal::RemoteReference> reference)
      : reference_(std::move(reference)) {}

  // Null if this refers to nothing.
  std::shared_ptr<internal::RemoteReference> reference_;
};

// Sends the reference, and leaves the value on its owner.
template <typename T>
struct Codec<Remote<T>> : internal::BuiltInCodec<> {
  static std::string Name() {
    return "remote<" + internal::ValueTypeName<T>() + ">";
  }
  static void Write(Writer& out, const Remote<T>& remote) {
    out.WriteReference(remote.reference_);
  }
  static void Read(Reader& in, Remote<T>& remote) {
    remote.reference_ = in.ReadReference();
  }
};

}  // namespace tandem::c10d::rpc

#endif  // TANDEM_C10D_RPC_CLIENT_H_
