#ifndef TANDEM_C10D_RPC_AGENT_AGENT_IMPL_H_
#define TANDEM_C10D_RPC_AGENT_AGENT_IMPL_H_

#include <cstdint>
#include <functional>
#include <map>
#include <memory>
#include <mutex>
#include <set>
#include <stop_token>
#include <string>
#include <utility>
#include <vector>

#include "absl/container/flat_hash_map.h"
#include "tandem/c10d/event_count.h"
#include "tandem/c10d/rpc/agent/flow_control.h"
#include "tandem/c10d/rpc/agent/handler_pool.h"
#include "tandem/c10d/rpc/agent/membership.h"
#include "tandem/c10d/rpc/agent/reference_counter.h"
#include "tandem/c10d/rpc/router.h"
#include "tandem/c10d/rpc/transport/network.h"
#include "tandem/core/fork/fork.h"

namespace tandem::c10d::rpc::internal {

// The implementation of an agent. It matches replies with pending calls, and
// requests with handlers. A call to this worker itself takes the same path as
// any other, except that its messages skip the link.
//
//   caller                              callee
//   Call: adds to pending_
//              --- kRequest --->        AcceptRequest, Dispatch
//                                       the handler runs on a pool
//              <-- kReply or kError --  IncomingCall::Reply or Fail
//   Complete: removes from pending_
//
// A call also completes by timing out, by being cancelled, or by the loss of
// either worker. Whichever comes first removes it from `pending_`, so it
// completes exactly once and a late reply is dropped.
//
// Threads:
//   - Any thread may make a call, and serialises and sends the request itself.
//     It first waits for credit from `flow_control_`, if the callee's backlog
//     is full.
//   - The I/O thread of `network_` receives frames and expires calls. It never
//     runs user code, so a reply never waits for a handler. A thread that has
//     just made a call or run a handler does that work for a moment instead:
//     see Network::Poll.
//   - `handler_pool_` runs ordinary handlers, a limited number at once.
//   - `urgent_pool_` runs urgent handlers.
//   - `callbacks_` runs all other user code: the callbacks of futures, users'
//     codecs for replies, and deleters.
//
// Thread-safe. `mutex_` guards the calls, the requests and the state of the
// peers, and is never held while user code runs.
//
// In a child made by fork, each method of AgentInterface returns before it
// takes a lock, with an error if it can.
//
// The methods are defined in agent_impl.cc (sending and receiving), calling.cc,
// serving.cc and shutdown.cc.
class AgentImpl final : public AgentInterface,
                        public std::enable_shared_from_this<AgentImpl>,
                        private Network::Listener,
                        private BlobAllocator {
 public:
  // Creates an agent with the connector of `roster`. It has no connection yet.
  static absl::StatusOr<std::shared_ptr<AgentImpl>> Create(
      Roster& roster, const AgentOptions& options);

  AgentImpl(Roster& roster, const AgentOptions& options, Allocator heap);

  // Begins to accept connections, and blocks until connected to `neighbours`.
  // Even if it fails, ShutdownNow must be called before the agent is destroyed.
  absl::Status Connect(absl::Span<const int> neighbours, Deadline deadline);

  // Returns whether some other worker is lost.
  bool HasLostAPeer();

  int rank() const override { return rank_; }
  const std::vector<std::string>& names() const override { return names_; }

  absl::Status Call(const CallOptions& options, const Worker& to,
                    std::string_view function, std::string_view signature,
                    PayloadWriter write_payload,
                    Completion completion) override;
  void PollForReply(int callee, absl::FunctionRef<bool()> is_over) override;
  absl::Status Register(std::string_view name, Handler handler,
                        const HandlerOptions& options) override;
  std::shared_ptr<RemoteReference> Keep(OwnedValue owned) override {
    if (stamp_.inherited()) return nullptr;
    return reference_counter_.Keep(std::move(owned), weak_from_this());
  }
  void Release(const RemoteReference& reference) override {
    if (!stamp_.inherited()) reference_counter_.Release(reference);
  }
  void Start() override;
  bool is_serving() override;
  absl::Status Shutdown(absl::Duration timeout) override;
  void ShutdownNow() override { End(/*is_orderly=*/false); }
  void JoinThreads() override;

  // Installs the callbacks through which distributed autograd follows calls.
  absl::Status SetExtension(Extension extension) override;

 private:
  class IncomingCallImpl;

  // A call that this worker has made, and whose reply has not come.
  struct PendingCall {
    int to;  // The callee's rank, or -1 if there is no such worker.
    std::string function;
    absl::Duration timeout;  // For the error message.
    Deadline deadline;
    Completion completion;
    std::shared_ptr<Baggage> baggage;
    uint16_t depth = DepthScope::Current();
    // Cancels the call when CallOptions::stop is stopped.
    std::unique_ptr<std::stop_callback<std::function<void()>>> on_stop;
  };

  struct RegisteredHandler {
    Handler handler;
    HandlerOptions options;
  };

  // What this worker knows of one worker, which may be itself.
  struct Peer {
    // OK until the peer is lost. Afterwards, the error for calls to it.
    absl::Status loss;
    // Whether the peer left after the job was found quiescent, so that its loss
    // is no error.
    bool had_orderly_shutdown = false;
    // The peer's requests that are not started until it has read the replies to
    // earlier ones.
    std::vector<std::shared_ptr<IncomingCallImpl>> held_requests;
  };

  // Network::Listener.
  absl::Status OnFrame(int from, Frame frame) override;
  void OnClosed(int peer, const absl::Status& cause) override;
  void OnRefused(int peer) override;
  void OnCannotConnect(int peer, const absl::Status& error) override;
  void OnConfirmed() override;
  Deadline OnTimer() override;

  // Returns a pool whose threads poll the link to a handler's caller when they
  // have no other job.
  std::shared_ptr<HandlerPool> NewHandlerPool(int max_running, int max_threads);

  // Acts on whatever `membership_` has just learnt.
  void OnNews();

  // Allocates a blob, which holds the bytes of a large tensor, for a message
  // from this worker to itself.
  absl::StatusOr<Storage> NewBlob(size_t bytes) override {
    return heap_.Allocate(bytes);
  }

  // Runs `write_payload` to serialise a message for rank `to`. Fails if it
  // throws, exceeds the size limit or writes a Remote of another agent.
  absl::StatusOr<Message> BuildMessage(int to, bool is_reply,
                                       std::shared_ptr<Baggage> baggage,
                                       PayloadWriter write_payload);

  // Sends `message` to rank `to` as a frame, after accounting for its
  // references. If `to` is this worker, delivers it at once. Never blocks.
  // `kind` gives `id` and `detail` their meanings: see wire/frame.h.
  void SendMessage(int to, Kind kind, uint64_t id, uint64_t detail = 0,
                   Message message = {}, Credit credit = {});

  // Acts on a request, reply, error, cancellation or return of credit
  // from rank `from`.
  void Deliver(int from, Kind kind, uint64_t id, uint64_t detail,
               Message message, Credit credit);

  // Fails the call whose request, reply or error `frame` could not be
  // allocated.
  void FailUnallocated(int from, const Frame& frame);

  // Frees the `credit` of a message from rank `from`, and sends kCredit if
  // enough has been freed.
  void ReturnCredit(int from, Credit credit);

  // Returns the rank of `worker`, or NotFound.
  absl::StatusOr<int> RankOf(const Worker& worker) const;

  // Serialises a request, waits for credit, sends the request, and moves `call`
  // into `pending_` if it expects a reply. On failure, leaves `call` for the
  // caller to complete.
  absl::Status TryCall(const CallOptions& options, std::string_view signature,
                       PayloadWriter write_payload, PendingCall& call);

  // Ends the pending call `id` with `reply`, unless it has ended already. If
  // `tells_callee`, also sends kCancel so that the handler can stop.
  void Complete(uint64_t id, absl::StatusOr<Message> reply,
                bool tells_callee = false);

  // Returns `error` prefixed with the call's function and worker.
  absl::Status AnnotateWithCall(const PendingCall& call,
                                const absl::Status& error) const;

  // Completes with `error` every pending call whose callee `is_affected`.
  // `tells_callee` is as for Complete.
  void FailCalls(absl::FunctionRef<bool(int to)> is_affected,
                 const absl::Status& error, bool tells_callee = false);

  // Counts a request that has just arrived as being served, and dispatches it.
  void AcceptRequest(int from, uint64_t id, uint64_t baggage_id,
                     Message message, Credit credit);

  // Hands `request` to the pool that runs its handler, or fails it if there is
  // no such function. Before Start, queues it instead.
  void Dispatch(std::shared_ptr<IncomingCallImpl> request);

  // Dispatches the Peer::held_requests of rank `from` again.
  void DispatchHeldRequests(int from);

  // Stops the Request::stop token of call `id` from rank `from`, or of all that
  // rank's calls if there is no `id`.
  void StopRequests(int from, std::optional<uint64_t> id);

  // Handles kFetch: replies with a copy of the value behind a Remote.
  static absl::Status ServeFetch(const std::shared_ptr<IncomingCall>& call);

  // Returns whether this thread is running a handler of any agent.
  static bool IsInHandler();

  // Blocks until `condition`, which is evaluated under `mutex_`, holds. Returns
  // false if `deadline` passes first.
  bool WaitUntil(Deadline deadline, absl::FunctionRef<bool()> condition)
      ABSL_LOCKS_EXCLUDED(mutex_);

  // Returns whether this worker has no call, request or callback in progress.
  bool IsIdle() const ABSL_EXCLUSIVE_LOCKS_REQUIRED(mutex_) {
    return pending_.empty() && num_serving_ + num_completing_ == 0;
  }

  // Wakes AwaitQuiescence if it is waiting for IsIdle, and that now holds. A
  // server spends its life in Shutdown, so waking it after every request would
  // cost more than the request.
  void NotifyIfIdle() ABSL_EXCLUSIVE_LOCKS_REQUIRED(mutex_) {
    if (awaits_idle_ && IsIdle()) changed_.NotifyAll();
  }

  // Blocks until every worker that is not lost is in Shutdown and no call is in
  // flight anywhere.
  absl::Status AwaitQuiescence(absl::Duration timeout);

  // Returns the error for a Shutdown that `ranks` have held up for `timeout`.
  // If there are none, this worker itself has.
  absl::Status BlameForTimeout(const std::vector<int>& ranks,
                               absl::Duration timeout) const;

  // Tells the peers that this agent has shut down, stops the network, and
  // cancels all calls and requests. Only the first call does so. `is_orderly`
  // means that AwaitQuiescence succeeded.
  void End(bool is_orderly);

  absl::Status CheckNotInherited() const { return stamp_.Check("the agent"); }

  const ForkStamp stamp_;
  const int rank_;
  const std::vector<std::string> names_;  // By rank.
  const std::vector<Member> members_;     // By rank; for error messages.
  const size_t max_message_bytes_;
  const absl::Duration call_timeout_;

  // Allocates the blobs that are not in a pool shared with a peer.
  const Allocator heap_;
  Network network_;
  Membership membership_;  // May be called under `mutex_`.
  ReferenceCounter reference_counter_;
  FlowControl flow_control_;  // May be called under `mutex_`, except to wait.

  // Notified on every change that WaitUntil may be waiting for.
  EventCount changed_;
  std::once_flag end_once_;

  Mutex mutex_;
  bool is_started_ ABSL_GUARDED_BY(mutex_) = false;
  bool is_shutting_down_ ABSL_GUARDED_BY(mutex_) = false;  // In Shutdown.
  bool awaits_idle_ ABSL_GUARDED_BY(mutex_) = false;       // See NotifyIfIdle.
  // The latest error of OnCannotConnect, since Shutdown last cleared it.
  absl::Status connect_error_ ABSL_GUARDED_BY(mutex_);
  bool has_ended_ ABSL_GUARDED_BY(mutex_) = false;  // End has begun.

  // Whether this worker has made a call or received a request since its last
  // idle report.
  bool has_been_busy_ ABSL_GUARDED_BY(mutex_) = false;
  std::vector<Peer> peers_ ABSL_GUARDED_BY(mutex_);  // By rank.
  std::shared_ptr<const Extension> extension_ ABSL_GUARDED_BY(mutex_);

  // The calling side. Call ids start at 1, since 0 asks for no reply.
  uint64_t last_call_id_ ABSL_GUARDED_BY(mutex_) = 0;
  absl::flat_hash_map<uint64_t, PendingCall> pending_ ABSL_GUARDED_BY(mutex_);

  // The deadline and id of each call in `pending_`, earliest first.
  std::set<std::pair<Deadline, uint64_t>> deadlines_ ABSL_GUARDED_BY(mutex_);

  // When the I/O thread will next call OnTimer. A call with an earlier deadline
  // must wake it.
  Deadline timer_deadline_ ABSL_GUARDED_BY(mutex_) = Deadline::Never();

  // The number of calls being completed, plus the tasks queued or running on
  // `callbacks_`. Either may make more calls, so a shutdown waits for them.
  int num_completing_ ABSL_GUARDED_BY(mutex_) = 0;

  // The serving side. These are the registered functions, by name.
  std::map<std::string, std::shared_ptr<const RegisteredHandler>, std::less<>>
      handlers_ ABSL_GUARDED_BY(mutex_);

  // Requests that arrived before Start.
  std::vector<std::shared_ptr<IncomingCallImpl>> early_requests_
      ABSL_GUARDED_BY(mutex_);

  // The source of each unfinished request's stop token, by caller and call id.
  std::map<std::pair<int, uint64_t>, std::stop_source> stop_sources_
      ABSL_GUARDED_BY(mutex_);

  // The number of requests that have arrived and are not finished.
  int num_serving_ ABSL_GUARDED_BY(mutex_) = 0;

  // A thread pool that counts its tasks in `num_completing_`, so that a
  // shutdown waits for them. A task makes its calls at the nesting depth of the
  // thread that queued it.
  class CallbackExecutor final : public Executor {
   public:
    explicit CallbackExecutor(AgentImpl& agent) : agent_(agent) {}
    void Execute(Task task) override;
    absl::Status StartFirstThread() { return threads_.StartFirstThread(); }
    void Join() { threads_.Join(); }
    // Returns whether this thread is running a task of any agent's executor.
    static bool IsInTask();

   private:
    static constexpr int kMaxThreads = 4096;

    AgentImpl& agent_;
    ThreadPool threads_{kMaxThreads};
  };

  const std::shared_ptr<HandlerPool> handler_pool_;
  const std::shared_ptr<HandlerPool> urgent_pool_;
  CallbackExecutor callbacks_{*this};
};

}  // namespace tandem::c10d::rpc::internal

#endif  // TANDEM_C10D_RPC_AGENT_AGENT_IMPL_H_
