#include "tandem/examples/custom_backend/store_backend.h"

#include <algorithm>
#include <atomic>
#include <cstring>
#include <memory>
#include <optional>
#include <string>
#include <utility>
#include <vector>

#include "tandem/core/future.h"
#include "tandem/core/kernels/reduce.h"
#include "tandem/core/status.h"

namespace example {
namespace {

using tandem::c10d::Bytes;
using tandem::c10d::Member;
using tandem::c10d::Operation;
using tandem::c10d::OpKind;
using tandem::c10d::Progress;
using tandem::c10d::Signature;

// One message for each rank, or from each rank, indexed by rank. A message is
// the bytes of the collective's Signature, followed by the payload.
using Messages = std::vector<std::string>;

// Runs every collective in the same way: each rank pushes one message to every
// rank, itself included, and pops one from every rank. The store has a queue
// for each ordered pair of ranks, and a "failure" key for the group's first
// error. c10d/backend.h gives the contract of each method.
//
// Calls to a store block, and Begin and Advance must not, so a thread of the
// backend's own exchanges the messages. That thread sees only copies of the
// tensors, so Fail need not wait for it to stop.
class Backend final : public tandem::c10d::Backend {
 public:
  Backend(int rank, absl::Span<const Member> members,
          std::shared_ptr<tandem::c10d::Store> store)
      : rank_(rank),
        members_(members.begin(), members.end()),
        store_(std::move(store)) {}

  // Starts the thread during creation, when a refusal can still be reported.
  absl::Status StartThread() { return thread_.StartFirstThread(); }

  std::string_view name() const override { return "store"; }
  tandem::c10d::EventCount& doorbell() override { return event_count_; }

  // Refuses barriers, sends, receives and large collectives.
  absl::Status Supports(const Operation& operation) const override {
    if (operation.kind() == OpKind::kBarrier ||
        !IsCollective(operation.kind())) {
      return absl::UnimplementedError("it has only collectives with data");
    }
    for (int peer = 0; peer < operation.ranks; ++peer) {
      if (std::max(operation.To(peer).size(), operation.From(peer).size()) >
          kMaxBytes) {
        return absl::UnimplementedError("it takes at most 4 MiB for each peer");
      }
    }
    return absl::OkStatus();
  }

  // Copies the outgoing bytes into messages, and starts to exchange them on the
  // backend's thread.
  void Begin(Operation& operation) override {
    Messages messages(operation.ranks);
    for (int peer = 0; peer < operation.ranks; ++peer) {
      const Bytes bytes = operation.To(peer);
      messages[peer]
          .assign(reinterpret_cast<const char*>(&operation.signature),
                  sizeof(Signature))
          .append(reinterpret_cast<const char*>(bytes.data()), bytes.size());
    }
    tandem::Promise<Messages> promise;
    replies_ = promise.future();
    thread_.Execute([this, messages = std::move(messages),
                     promise = std::move(promise)]() mutable {
      promise.Set(ExchangeMessages(messages));
      // Wakes the group, which then calls Advance.
      event_count_.NotifyAll();
    });
  }

  // Once all messages have arrived, checks that the ranks agree, and then
  // reduces or copies the payloads into the output.
  absl::StatusOr<Progress> Advance(Operation& operation) override {
    if (!replies_.IsReady()) return Progress::kStalled;
    TANDEM_ASSIGN_OR_RETURN(const Messages messages, replies_.Wait());
    std::vector<Signature> signatures(operation.ranks);
    std::vector<const void*> payloads(operation.ranks);
    for (int peer = 0; peer < operation.ranks; ++peer) {
      messages[peer].copy(reinterpret_cast<char*>(&signatures[peer]),
                          sizeof(Signature));
      payloads[peer] = messages[peer].data() + sizeof(Signature);
    }
    TANDEM_RETURN_IF_ERROR(CheckAgreement(signatures));

    const Signature& signature = last_finished_.emplace(operation.signature);
    if (Reduces(signature.kind)) {
      tandem::kernels::Reduce(
          signature.dtype(), signature.op(), payloads,
          {operation.output.data()},
          operation.output.size() / SizeOf(signature.dtype()));
      return Progress::kDone;
    }
    for (int peer = 0; peer < operation.ranks; ++peer) {
      const Bytes target = operation.From(peer);
      std::copy_n(static_cast<const std::byte*>(payloads[peer]), target.size(),
                  target.begin());
    }
    return Progress::kDone;
  }

  // Has nothing to report: AwaitMessage checks each peer while it waits, and
  // Advance returns its error.
  absl::Status CheckPeers() override { return absl::OkStatus(); }

  // Blames the one rank whose message the backend's thread is waiting for.
  absl::Status BlameStragglers(const Operation& /*operation*/) override {
    return members_[awaited_rank_].Absent("did not arrive", last_finished_);
  }

  // Publishes `cause` for the peers, unless another rank has failed first.
  void Fail(const absl::Status& cause) override {
    ended_ = true;
    store_->CompareSet("failure", "", tandem::c10d::EncodeStatus(cause))
        .IgnoreError();
  }

  // Sends each rank an empty message, which means that this rank has closed.
  void Close() override {
    ended_ = true;
    for (const Member& peer : members_) {
      store_->QueuePush(QueueName(rank_, peer.rank), "").IgnoreError();
    }
  }

 private:
  // The largest payload of one message.
  static constexpr size_t kMaxBytes = size_t{4} << 20;

  // Returns the name of the store's queue for messages from one rank to
  // another.
  static std::string QueueName(int from, int to) {
    return absl::StrFormat("%d>%d", from, to);
  }

  // Sends each rank its message, and blocks until one has come from every rank.
  // Runs on the backend's thread.
  absl::StatusOr<Messages> ExchangeMessages(const Messages& messages) {
    for (const Member& peer : members_) {
      TANDEM_RETURN_IF_ERROR(
          store_->QueuePush(QueueName(rank_, peer.rank), messages[peer.rank]));
    }
    Messages replies;
    for (const Member& peer : members_) {
      awaited_rank_ = peer.rank;
      TANDEM_ASSIGN_OR_RETURN(replies.emplace_back(), AwaitMessage(peer));
    }
    return replies;
  }

  // Blocks until the next message from `peer` arrives, and returns it. Fails if
  // any rank has reported a failure, `peer` has closed or died, or this backend
  // has ended.
  absl::StatusOr<std::string> AwaitMessage(const Member& peer) {
    while (!ended_) {
      // Check before popping, since the peer may send its message and then
      // exit.
      const bool was_dead = members_[rank_].SeesDead(peer);
      absl::StatusOr<std::string> message =
          store_->QueuePop(QueueName(peer.rank, rank_), absl::Milliseconds(50));
      if (message.ok() ? !message->empty()
                       : !absl::IsDeadlineExceeded(message.status())) {
        return message;
      }
      // No message came, or the peer has closed. Read the failure key first: a
      // peer that left because of a failure reported it beforehand.
      const absl::StatusOr<std::string> failure =
          store_->Get("failure", absl::ZeroDuration());
      if (failure.ok()) return tandem::c10d::DecodeStatus(*failure);
      if (message.ok()) return peer.ClosedTooSoon();
      if (was_dead) return peer.Died();
    }
    return absl::CancelledError("the group has ended");
  }

  const int rank_;
  const std::vector<Member> members_;
  const std::shared_ptr<tandem::c10d::Store> store_;
  tandem::c10d::EventCount event_count_;
  // The incoming messages of the collective in progress.
  tandem::Future<Messages> replies_{Messages()};
  std::optional<Signature> last_finished_;  // For BlameStragglers.
  std::atomic<int> awaited_rank_ = 0;
  // Set by Fail and Close, to stop the thread.
  std::atomic<bool> ended_ = false;
  // Declared last, so that it is joined before the members that it uses are
  // destroyed.
  tandem::ThreadPool thread_{1};
};

}  // namespace

tandem::c10d::BackendFactory StoreBackend() {
  return [](tandem::c10d::BackendContext& context)
             -> absl::StatusOr<std::unique_ptr<tandem::c10d::Backend>> {
    TANDEM_ASSIGN_OR_RETURN(const absl::Span<const Member> members,
                            context.members());
    auto backend =
        std::make_unique<Backend>(context.rank(), members, context.store());
    TANDEM_RETURN_IF_ERROR(backend->StartThread());
    return backend;
  };
}

}  // namespace example
