// The options of calls and handlers, and AgentInterface: the type-erased
// interface through which the templates of client.h and agent.h route calls to
// an agent's implementation.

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

// Identifies a worker by its rank or by its name.
using Worker = std::variant<int, std::string_view>;

// Settings for one call, given to Client::CallWith or NotifyWith.
struct CallOptions {
  // How long to wait for room in the backlog and for the reply, in all. By
  // default, AgentOptions::timeout.
  std::optional<absl::Duration> timeout;

  // A stop request on this token fails the call with Cancelled at once.
  std::stop_token stop;

  // Sends the request at once even if the worker's backlog is full, and does
  // not count it there. Nothing bounds such requests, so keep this for small
  // messages that others depend on.
  bool is_urgent = false;
};

// Describes the call that is being served. A handler receives it by taking a
// `const Request&` as its first parameter.
struct Request {
  int caller;  // The caller's rank.

  // Is stopped when the caller no longer wants the result, because it cancelled
  // the call, timed out or died.
  std::stop_token stop;
};

// Settings for one function, given to Agent::Register.
struct HandlerOptions {
  // Runs the handler at once, even if AgentOptions::threads handlers are
  // already running. For short handlers.
  bool is_urgent = false;
};

namespace internal {

// Writes the arguments of a request, or the result in a reply.
using PayloadWriter = absl::FunctionRef<void(Writer&)>;

// A request that this worker is serving. The first call of Reply or Fail
// answers it, from any thread, and later ones are ignored. If it is destroyed
// unanswered, the caller gets Cancelled.
class IncomingCall {
 public:
  virtual ~IncomingCall() = default;

  virtual const Request& request() const = 0;
  virtual Reader& arguments() = 0;

  // Fails unless the caller sent the same `signature`, which is the handler's.
  virtual absl::Status CheckSignature(std::string_view signature) const = 0;

  // Answers with the result that `write_payload` writes.
  virtual void Reply(PayloadWriter write_payload) = 0;

  // Answers with `error`.
  virtual void Fail(const absl::Status& error) = 0;
};

// A registered function with its types erased. It answers the call, now or
// later, or else returns an error for the agent to send.
using Handler =
    std::function<absl::Status(const std::shared_ptr<IncomingCall>&)>;

// What the caller does when its call ends.
struct Completion {
  // Is called once, with the reply or the error. If it is empty, the request
  // asks for no reply.
  absl::AnyInvocable<void(absl::StatusOr<Reader>)> function;

  // Whether decoding the reply runs a user's codec, which the I/O thread must
  // not do.
  bool runs_user_code = false;

  // Where AgentInterface::Call stores the callee's rank, if it is not null.
  int* callee = nullptr;
};

// The value behind a Remote, with its type erased. Only its owner has it.
struct OwnedValue {
  std::shared_ptr<void> value;
  const std::type_info* type = nullptr;

  // The type's name in signatures: see ValueTypeName.
  std::string name;

  // Serialises the value for Remote::Fetch. Null if the type has no codec.
  void (*write)(Writer&, const void*) = nullptr;
};

class AgentInterface;

// The state that the copies of one Remote share. On the owner it holds the
// value. On any other worker it stands for one unit of the owner's reference
// count. agent/reference_counter.h describes the protocol.
struct RemoteReference {
  // Drops the value on the owner. Elsewhere, tells the owner of the release.
  ~RemoteReference();

  std::weak_ptr<AgentInterface> agent;
  int owner = 0;     // The owner's rank.
  uint64_t id = 0;   // Unique among the values of that owner.
  OwnedValue owned;  // Empty except on the owner.
};

// The built-in function that Remote::Fetch calls on the owner.
inline constexpr std::string_view kFetch = "tandem/fetch";

// An agent without template parameters, implemented by AgentImpl. A method with
// no comment here has the contract of its namesake in Client or Agent.
//
// Thread-safe.
class AgentInterface {
 public:
  virtual ~AgentInterface() = default;

  virtual int rank() const = 0;
  virtual const std::vector<std::string>& names() const = 0;

  // Sends a request, whose arguments `write_payload` writes before this
  // returns. If it cannot be sent, returns the error and also passes it to
  // `completion`.
  virtual absl::Status Call(const CallOptions& options, const Worker& to,
                            std::string_view function,
                            std::string_view signature,
                            PayloadWriter write_payload,
                            Completion completion) = 0;

  // Reads the frames from rank `callee` on the calling thread, until `is_over`
  // returns true or 100 microseconds have passed. See ReplyState.
  virtual void PollForReply(int callee, absl::FunctionRef<bool()> is_over) = 0;

  virtual absl::Status Register(std::string_view name, Handler handler,
                                const HandlerOptions& options) = 0;
  virtual std::shared_ptr<RemoteReference> Keep(OwnedValue owned) = 0;

  // Tells the owner that this worker has dropped a borrowed reference.
  virtual void Release(const RemoteReference& reference) = 0;

  virtual void Start() = 0;

  // Returns whether the agent has been started and has not shut down.
  virtual bool is_serving() = 0;

  virtual absl::Status Shutdown(absl::Duration timeout) = 0;
  virtual void ShutdownNow() = 0;

  // Waits for the running handlers and callbacks, and ends their threads. Call
  // it after shutting down.
  virtual void JoinThreads() = 0;

  // The hooks through which distributed autograd attaches to an agent.
  struct Extension {
    // Returns this worker's baggage for the id in a request. Usually runs on
    // the I/O thread, so it must not block.
    std::function<std::shared_ptr<Baggage>(uint64_t id)> find_baggage;
    // Is told, on a callback thread, of each worker that has died or shut down,
    // including this one.
    std::function<void(int rank, const absl::Status& how)> on_worker_lost;
    // Maps the baggage of a call, which may be null, to the baggage with which
    // its reply is read. Runs on the calling thread, under the agent's lock.
    std::function<std::shared_ptr<Baggage>(std::shared_ptr<Baggage>)>
        baggage_for_reply;
  };

  // Installs the hooks. Fails if the agent has been started or already has
  // some.
  virtual absl::Status SetExtension(Extension extension) = 0;
};

}  // namespace internal
}  // namespace tandem::c10d::rpc

#endif  // TANDEM_C10D_RPC_ROUTER_H_
