// Calls of C++ functions on other processes. docs/rpc.md is the manual.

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

struct AgentOptions {
  // Unique in the job. By default "worker" and the rank.
  std::string name;

  // As in InitOptions: by default they come from the launcher's variables. The
  // store is needed only during creation.
  std::optional<int> rank;
  std::optional<int> size;
  std::shared_ptr<Store> store;

  // Tells apart sets of agents that are created at the same time on one store.
  std::string job = "default";

  absl::Duration timeout = absl::Minutes(1);  // For each call.
  absl::Duration creation_timeout = absl::Minutes(10);

  // How many handlers run at once. One that waits for a Future does not count.
  int threads = 16;

  // For a request or a reply, with its tensors. The least of all workers'
  // holds.
  size_t max_message_bytes = size_t{1} << 30;

  NetworkOptions network;  // For workers on other hosts.

  // For those on this one too, if any worker says so.
  bool always_use_tcp = false;
};

namespace internal {

template <typename T>
void Answer(const std::shared_ptr<Incoming>& call, const T& value) {
  call->Reply([&](Writer& out) { out.Write(value); });
}
inline void Answer(const std::shared_ptr<Incoming>& call,
                   const absl::Status& status) {
  status.ok() ? call->Reply([](Writer&) {}) : call->Fail(status);
}
template <typename T>
void Answer(const std::shared_ptr<Incoming>& call,
            const absl::StatusOr<T>& result) {
  result.ok() ? Answer(call, *result) : call->Fail(result.status());
}
template <typename T>
void Answer(const std::shared_ptr<Incoming>& call, const Future<T>& future) {
  future.OnReady([call](const Result<T>& result) { Answer(call, result); });
}

template <typename R, typename... Args>
Handler MakeHandler(std::function<R(const Request&, Args...)> function) {
  return
      [function = std::move(function)](const std::shared_ptr<Incoming>& call) {
        using Value = typename tandem::internal::Unwrap<R>::type;
        TANDEM_RETURN_IF_ERROR(
            call->Expect(SignatureOf<Value, std::decay_t<Args>...>()));
        std::tuple<std::decay_t<Args>...> arguments;
        call->arguments().Read(arguments);
        TANDEM_RETURN_IF_ERROR(call->arguments().Finish());
        const auto run = [&](auto&... values) {
          return function(call->request(), std::move(values)...);
        };
        if constexpr (std::is_void_v<R>) {
          std::apply(run, arguments);
          Answer(call, absl::OkStatus());
        } else {
          Answer(call, std::apply(run, arguments));
        }
        return absl::OkStatus();
      };
}

template <typename R, typename... Args>
Handler MakeHandler(std::function<R(Args...)> function) {
  return MakeHandler(std::function<R(const Request&, Args...)>(
      [function = std::move(function)](const Request&, Args... arguments) {
        return function(std::forward<Args>(arguments)...);
      }));
}

}  // namespace internal

// One worker of a job: it serves functions by name, and calls those of the
// others.
//
// Thread-safe. Destroying it is ShutdownNow, and then waits for the handlers
// and callbacks that are running, and for their threads.
class Agent : public Client {
 public:
  // Returns once it is connected to every other worker.
  static absl::StatusOr<std::unique_ptr<Agent>> Create(
      const AgentOptions& options = {});

  using Client::Client;
  Agent(const Agent&) = delete;
  Agent& operator=(const Agent&) = delete;
  ~Agent();

  // `handler` is a function or a lambda with arguments of the types in codec.h,
  // and perhaps a `const Request&` before them. It returns void, a Status, or
  // such a type, alone or in a StatusOr or a Future. It may throw, block and
  // make calls, and may run on several threads at once.
  template <typename F>
  absl::Status Register(std::string_view name, F handler,
                        const HandlerOptions& options = {}) {
    return router().Register(
        name, internal::MakeHandler(std::function(std::move(handler))),
        options);
  }

  // Begins to serve. Requests wait until then, so register the functions first.
  void Start() { router().Start(); }

  // Goes on serving until every worker has called it and no call is in flight
  // anywhere, and then shuts down. It does not wait for a worker that is gone,
  // but returns Unavailable for it. A worker that only serves spends its life
  // here, so by default there is no timeout. ShutdownNow cancels it.
  absl::Status Shutdown(absl::Duration timeout = absl::InfiniteDuration()) {
    return router().Shutdown(timeout);
  }

  // Shuts down without waiting for peers or handlers. Its own calls get
  // Cancelled, and those made of it Unavailable. It may be called again, and
  // from a handler.
  void ShutdownNow() { router().ShutdownNow(); }
};

}  // namespace tandem::c10d::rpc

#endif  // TANDEM_C10D_RPC_AGENT_H_
