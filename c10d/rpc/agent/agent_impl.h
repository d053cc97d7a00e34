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
#include "tandem/c10d/rpc/agent/handler_pool.h"
#include "tandem/c10d/rpc/agent/references.h"
#include "tandem/c10d/rpc/router.h"
#include "tandem/c10d/rpc/transport/network.h"

namespace tandem::c10d::rpc::internal {

// The implementation of Router: it matches calls with replies, and requests
// with handlers. A call to this worker itself takes the same path, less the
// link.
//
// calling.cc, serving.cc and shutdown.cc each have their part of it.
class AgentImpl final : public Router,
                        public std::enable_shared_from_this<AgentImpl>,
                        private Network::Listener,
                        private BlobAllocator {
 public:
  static absl::StatusOr<std::shared_ptr<AgentImpl>> Create(
      Mesh mesh, const AgentOptions& options);

  AgentImpl(const Mesh& mesh, const AgentOptions& options, Allocator heap);

  int rank() const override { return rank_; }
  const std::vector<std::string>& names() const override { return names_; }

  absl::Status Call(const CallOptions& options, const Worker& to,
                    std::string_view function, std::string_view signature,
                    Fill fill, Completion completion) override;
  absl::Status Register(std::string_view name, Handler handler,
                        const HandlerOptions& options) override;
  std::shared_ptr<Hold> Keep(Kept kept) override {
    return references_.Keep(std::move(kept), weak_from_this());
  }
  void LetGo(const Hold& hold) override { references_.LetGo(hold); }
  void Start() override;
  bool is_serving() override;
  absl::Status Shutdown(absl::Duration timeout) override;
  void ShutdownNow() override { End(/*is_orderly=*/false); }
  void JoinThreads() override;
  absl::Status Extend(Extension extension) override;

 private:
  class Served;

  struct Pending {
    int to;
    std::string function;
    absl::Duration timeout;
    Deadline deadline;
    Completion completion;
    std::shared_ptr<Baggage> baggage;
    std::unique_ptr<std::stop_callback<std::function<void()>>> on_stop;
  };

  struct Registered {
    Handler handler;
    HandlerOptions options;
  };

  struct Peer {
    absl::Status loss;  // Why it is gone, if it is.
    bool left_in_order = false;
    std::vector<bool> waves;  // For each, whether it had been busy.
  };

  absl::Status OnFrame(int from, Frame frame) override;
  void OnClosed(int peer, const absl::Status& why) override;
  Deadline OnTime() override;
  absl::StatusOr<Storage> NewBlob(size_t bytes) override {
    return heap_.Allocate(bytes);
  }

  absl::StatusOr<Message> Compose(int to, bool is_reply,
                                  std::shared_ptr<Baggage> baggage, Fill fill);
  void Post(int to, Kind kind, uint64_t id, uint64_t detail = 0,
            Message message = {});
  void Deliver(int from, Kind kind, uint64_t id, uint64_t detail,
               Message message);

  absl::StatusOr<int> Find(const Worker& worker) const;
  absl::Status TryCall(const CallOptions& options, std::string_view signature,
                       Fill fill, Pending& call);
  void Complete(uint64_t id, absl::StatusOr<Message> reply,
                bool tells_callee = false);
  absl::Status Explain(const Pending& call, const absl::Status& error) const;
  void FailCalls(absl::FunctionRef<bool(int to)> is_affected,
                 const absl::Status& error);

  void Admit(int from, uint64_t id, uint64_t baggage_id, Message message);
  void Dispatch(std::shared_ptr<Served> request);
  void StopRequests(int from, std::optional<uint64_t> id);
  static absl::Status Fetch(const std::shared_ptr<Incoming>& call);
  static bool IsInHandler();

  bool WaitUntil(Deadline deadline, absl::FunctionRef<bool()> condition)
      ABSL_LOCKS_EXCLUDED(mutex_);
  absl::Status AwaitQuiet(absl::Duration timeout);
  void End(bool is_orderly);

  const int rank_;
  const std::vector<std::string> names_;
  const std::vector<Member> members_;
  const size_t max_message_bytes_;
  const absl::Duration call_timeout_;
  const Allocator heap_;
  Network network_;
  References references_;
  EventCount changed_;  // Rings for whatever a shutdown may be waiting for.
  std::once_flag end_once_;

  Mutex mutex_;
  bool is_started_ ABSL_GUARDED_BY(mutex_) = false;
  bool is_shutting_down_ ABSL_GUARDED_BY(mutex_) = false;
  bool has_ended_ ABSL_GUARDED_BY(mutex_) = false;
  bool has_been_busy_ ABSL_GUARDED_BY(mutex_) = true;  // Since the last wave.
  std::vector<Peer> peers_ ABSL_GUARDED_BY(mutex_);
  std::shared_ptr<const Extension> extension_ ABSL_GUARDED_BY(mutex_);

  uint64_t last_call_ ABSL_GUARDED_BY(mutex_) = 0;
  absl::flat_hash_map<uint64_t, Pending> pending_ ABSL_GUARDED_BY(mutex_);
  std::set<std::pair<Deadline, uint64_t>> deadlines_ ABSL_GUARDED_BY(mutex_);
  // Of the I/O thread.
  Deadline next_look_ ABSL_GUARDED_BY(mutex_) = Deadline::Never();
  // Replies whose callbacks, which may make more calls, have yet to run.
  int completing_ ABSL_GUARDED_BY(mutex_) = 0;

  std::map<std::string, std::shared_ptr<const Registered>, std::less<>>
      handlers_ ABSL_GUARDED_BY(mutex_);
  std::vector<std::shared_ptr<Served>> early_
      ABSL_GUARDED_BY(mutex_);  // Before Start.
  std::map<std::pair<int, uint64_t>, std::stop_source> stops_
      ABSL_GUARDED_BY(mutex_);
  // Requests that are not finished with.
  int serving_ ABSL_GUARDED_BY(mutex_) = 0;

  // Runs tasks, and counts them as work that a shutdown waits for.
  class Callbacks final : public Executor {
   public:
    explicit Callbacks(AgentImpl& board) : board_(board) {}
    void Execute(Task task) override;
    void Join() { threads_.Join(); }
    static bool IsInTask();

   private:
    AgentImpl& board_;
    ThreadPool threads_{HandlerPool::kMaxThreads};
  };

  HandlerPool handler_pool_;
  Callbacks callbacks_{*this};
};

}  // namespace tandem::c10d::rpc::internal

#endif  // TANDEM_C10D_RPC_AGENT_AGENT_IMPL_H_
