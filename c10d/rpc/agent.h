// Remote procedure calls: an Agent registers C++ functions by name and calls
// those of other processes. docs/guides/rpc.md is the guide.

#ifndef TANDEM_C10D_RPC_AGENT_H_
#define TANDEM_C10D_RPC_AGENT_H_

#include <cstddef>
#include <functional>
#include <memory>
#include <optional>
#include <string>
#include <string_view>
#include <tuple>
#include <type_traits>
#include <utility>

#include "tandem/c10d/fault.h"            // IWYU pragma: export
#include "tandem/c10d/network_options.h"  // IWYU pragma: export
#include "tandem/c10d/rpc/client.h"       // IWYU pragma: export
#include "tandem/c10d/store/store.h"      // IWYU pragma: export

namespace tandem::c10d::rpc {

// Settings for Agent::Create.
struct AgentOptions {
  // This worker's name, which must be unique in the job. If empty, it is
  // "worker" followed by the rank.
  std::string name;

  // The worker's rank, the number of workers, and the store through which they
  // find each other. As in InitOptions, each comes from the launcher's
  // environment variables by default. The store is needed only during creation.
  std::optional<int> rank;
  std::optional<int> size;
  std::shared_ptr<Store> store;

  // Tells apart sets of agents that are created at the same time on one store.
  std::string job = "default";

  // How long a call waits for its reply, unless its CallOptions say otherwise.
  absl::Duration timeout = absl::Minutes(1);

  // How long Create waits for the other workers.
  absl::Duration creation_timeout = absl::Minutes(10);

  // How many handlers may run at once. A handler that is waiting for a Future
  // does not count.
  int threads = 16;

  // The largest request or reply, including its tensors. If workers give
  // different limits, the smallest applies to all. At least 4096.
  size_t max_message_bytes = size_t{1} << 30;

  // Chooses the address at which workers on other hosts connect to this one.
  NetworkOptions network;

  // Connects workers on the same host by TCP too, rather than by local sockets
  // and shared memory. It applies to the whole job if any worker sets it.
  bool always_use_tcp = false;

  // Bounds the backlog: the requests that one worker has sent to another and
  // that are not finished. A caller whose backlog is full waits. If workers
  // give different limits, the smallest applies to all. At least 65536. By
  // default it is 4 times max_message_bytes, but at least 64 MiB and at most a
  // quarter of the memory of the host or container.
  // docs/guides/rpc.md says how requests are counted.
  std::optional<size_t> max_backlog_bytes;

  // The most threads for handlers, including those that are waiting for a
  // Future. While all of them wait, further calls fail with ResourceExhausted.
  // Urgent handlers have as many threads again.
  int max_handler_threads = 4096;
};

namespace internal {

// Answers `call` with what its handler returned. There is an overload for each
// kind of result: a plain value, a Status, a StatusOr, and a Future, which is
// sent once it is ready.
template <typename T>
void SendResult(const std::shared_ptr<IncomingCall>& call, const T& value) {
  call->Reply([&](Writer& out) { out.Write(value); });
}
inline void SendResult(const std::shared_ptr<IncomingCall>& call,
                       const absl::Status& status) {
  status.ok() ? call->Reply([](Writer&) {}) : call->Fail(status);
}
template <typename T>
void SendResult(const std::shared_ptr<IncomingCall>& call,
                const absl::StatusOr<T>& result) {
  result.ok() ? SendResult(call, *result) : call->Fail(result.status());
}
template <typename T>
void SendResult(const std::shared_ptr<IncomingCall>& call,
                const Future<T>& future) {
  future.OnReady([call](const Result<T>& result) { SendResult(call, result); });
}

// Wraps a typed function as a type-erased Handler, which checks the caller's
// signature, decodes the arguments, calls `function` and sends its result.
template <typename R, typename... Args>
Handler MakeHandler(std::function<R(const Request&, Args...)> function) {
  return [function =
              std::move(function)](const std::shared_ptr<IncomingCall>& call) {
    using Value = typename tandem::internal::Unwrap<R>::type;
    TANDEM_RETURN_IF_ERROR(
        call->CheckSignature(SignatureOf<Value, std::decay_t<Args>...>()));
    std::tuple<std::decay_t<Args>...> arguments;
    call->arguments().Read(arguments);
    TANDEM_RETURN_IF_ERROR(call->arguments().Finish());
    const auto run = [&](auto&... values) {
      return function(call->request(), std::move(values)...);
    };
    if constexpr (std::is_void_v<R>) {
      std::apply(run, arguments);
      SendResult(call, absl::OkStatus());
    } else {
      SendResult(call, std::apply(run, arguments));
    }
    // A future may keep the call pending for long, so free the request's bytes.
    // A user's codec may have kept views of them, which last until the answer.
    if constexpr (BuiltIn<decltype(arguments)>) {
      const Reader freed = std::move(call->arguments());
    }
    return absl::OkStatus();
  };
}

// Wraps a function that does not take a Request as its first parameter.
template <typename R, typename... Args>
Handler MakeHandler(std::function<R(Args...)> function) {
  return MakeHandler(std::function<R(const Request&, Args...)>(
      [function = std::move(function)](const Request&, Args... arguments) {
        return function(std::forward<Args>(arguments)...);
      }));
}

}  // namespace internal

// One worker of an RPC job. It serves functions by name, and calls the
// functions of other workers through the methods of Client.
//
// The life of an agent is Create, Register for each function, Start, and
// Shutdown. Handlers and the callbacks of calls run on the agent's thread
// pools.
//
// Thread-safe. The destructor calls ShutdownNow, and then waits for the running
// handlers and callbacks and for their threads.
class Agent : public Client {
 public:
  // Creates this process's agent. Blocks until every other worker has created
  // its own. It connects to a few of them, and to the others on first use.
  static absl::StatusOr<std::unique_ptr<Agent>> Create(
      const AgentOptions& options = {});

  using Client::Client;
  Agent(const Agent&) = delete;
  Agent& operator=(const Agent&) = delete;
  ~Agent();

  // Lets any worker call `handler` by `name`. Returns AlreadyExists if the name
  // is taken.
  //
  // `handler` is a function or a lambda whose parameters have types that
  // codec.h supports, optionally after a `const Request&`. It returns void, a
  // Status, or a supported type, alone or in a StatusOr or a Future. It may
  // throw, block and make calls, and may run on several threads at once.
  template <typename F>
  absl::Status Register(std::string_view name, F handler,
                        const HandlerOptions& options = {}) {
    return impl().Register(
        name, internal::MakeHandler(std::function(std::move(handler))),
        options);
  }

  // Begins to serve requests. Those that arrive earlier are queued until this
  // call, so register the functions first.
  void Start() { impl().Start(); }

  // Keeps serving until every worker has called Shutdown and no call is in
  // flight anywhere, and then shuts down. Does not wait for a worker that is
  // lost, but returns Unavailable for it.
  //
  // A worker that only serves spends its life in this call, so by default there
  // is no timeout. ShutdownNow cancels the wait. A handler or callback cannot
  // call Shutdown, which would wait for that very handler.
  absl::Status Shutdown(absl::Duration timeout = absl::InfiniteDuration()) {
    return impl().Shutdown(timeout);
  }

  // Shuts down without waiting for peers or handlers. This worker's pending
  // calls fail with Cancelled, and other workers' calls to it with Unavailable.
  // May be called more than once, and from a handler.
  void ShutdownNow() { impl().ShutdownNow(); }
};

}  // namespace tandem::c10d::rpc

#endif  // TANDEM_C10D_RPC_AGENT_H_
