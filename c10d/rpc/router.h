// What the templates of client.h and agent.h need of an agent, with no types.

#ifndef TANDEM_C10D_RPC_ROUTER_H_
#define TANDEM_C10D_RPC_ROUTER_H_

#include <cstdint>
#include <functional>
#include <memory>
#include <optional>
#include <stop_token>
#include <string>
#include <string_view>
#include <typeinfo>
#include <variant>
#include <vector>

#include "absl/functional/any_invocable.h"
#include "absl/functional/function_ref.h"
#include "absl/time/time.h"
#include "tandem/c10d/rpc/message.h"

namespace tandem::c10d::rpc {

// A worker, by name or by rank.
using Worker = std::variant<int, std::string_view>;

struct CallOptions {
  // By default AgentOptions::timeout.
  std::optional<absl::Duration> timeout;

  // A request to stop fails the call with Cancelled, at once.
  std::stop_token stop;

  // It is queued however much is waiting to be sent. For small messages that
  // must not be lost.
  bool is_urgent = false;
};

// A handler may take one of these before its arguments.
struct Request {
  int caller;  // Its rank.

  // Says when the caller has given up, by cancelling, a deadline or its death.
  std::stop_token stop;
};

struct HandlerOptions {
  // It runs at once, even if AgentOptions::threads handlers are running. For
  // handlers that are short.
  bool is_urgent = false;
};

namespace internal {

using Fill = absl::FunctionRef<void(Writer&)>;

// A request that is being served. If it is dropped unanswered, that is its
// error.
class Incoming {
 public:
  virtual ~Incoming() = default;

  virtual const Request& request() const = 0;
  virtual Reader& arguments() = 0;

  // Fails unless the caller gave that signature.
  virtual absl::Status Expect(std::string_view signature) const = 0;

  // Only the first of these counts.
  virtual void Reply(Fill fill) = 0;
  virtual void Fail(const absl::Status& error) = 0;
};

using Handler = std::function<absl::Status(const std::shared_ptr<Incoming>&)>;

// Is given a call's reply or error, once. With no function, no reply is sent.
struct Completion {
  absl::AnyInvocable<void(absl::StatusOr<Reader>)> function;
  bool runs_user_code = false;
};

// A value that stays where it is.
struct Kept {
  std::shared_ptr<void> value;
  const std::type_info* type = nullptr;
  std::string name;                               // Its codec's.
  void (*write)(Writer&, const void*) = nullptr;  // If it has a codec.
};

class Router;

// What the copies of one Remote share.
struct Hold {
  ~Hold();

  std::weak_ptr<Router> router;
  int owner = 0;
  uint64_t id = 0;
  Kept kept;  // On the owner.
};

inline constexpr std::string_view kFetch = "tandem/fetch";

// Thread-safe. See Client and Agent for the contracts.
class Router {
 public:
  virtual ~Router() = default;

  virtual int rank() const = 0;
  virtual const std::vector<std::string>& names() const = 0;

  // Returns the error of a call that could not be sent, which `completion` gets
  // too.
  virtual absl::Status Call(const CallOptions& options, const Worker& to,
                            std::string_view function,
                            std::string_view signature, Fill fill,
                            Completion completion) = 0;
  virtual absl::Status Register(std::string_view name, Handler handler,
                                const HandlerOptions& options) = 0;
  virtual std::shared_ptr<Hold> Keep(Kept kept) = 0;
  virtual void LetGo(const Hold& hold) = 0;

  virtual void Start() = 0;
  virtual bool is_serving() = 0;
  virtual absl::Status Shutdown(absl::Duration timeout) = 0;
  virtual void ShutdownNow() = 0;
  virtual void JoinThreads() = 0;

  // `find` is called on the I/O thread for each request that has baggage, and
  // must not block. `on_lost` is told of each worker that has died or shut
  // down. `for_reply` is called by the thread that makes a call, under a lock,
  // and gives the baggage to read its reply with.
  struct Extension {
    std::function<std::shared_ptr<Baggage>(uint64_t id)> find;
    std::function<void(int rank, const absl::Status& how)> on_lost;
    std::function<std::shared_ptr<Baggage>(std::shared_ptr<Baggage>)> for_reply;
  };
  virtual absl::Status Extend(Extension extension) = 0;
};

}  // namespace internal
}  // namespace tandem::c10d::rpc

#endif  // TANDEM_C10D_RPC_ROUTER_H_
