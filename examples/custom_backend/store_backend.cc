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

// By peer: a signature, and then the bytes.
using Letters = std::vector<std::string>;

// Calls to a store block, so a thread makes them. It sees only copies of the
// tensors, and so a failure need not wait for it.
class Backend final : public tandem::c10d::Backend {
 public:
  Backend(int rank, absl::Span<const Member> members,
          std::shared_ptr<tandem::c10d::Store> store)
      : rank_(rank),
        members_(members.begin(), members.end()),
        store_(std::move(store)) {}

  std::string_view name() const override { return "store"; }
  tandem::c10d::EventCount& doorbell() override { return event_count_; }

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

  void Begin(Operation& operation) override {
    Letters letters(operation.ranks);
    for (int peer = 0; peer < operation.ranks; ++peer) {
      const Bytes bytes = operation.To(peer);
      letters[peer]
          .assign(reinterpret_cast<const char*>(&operation.signature),
                  sizeof(Signature))
          .append(reinterpret_cast<const char*>(bytes.data()), bytes.size());
    }
    tandem::Promise<Letters> promise;
    replies_ = promise.future();
    thread_.Execute([this, letters = std::move(letters),
                     promise = std::move(promise)]() mutable {
      promise.Set(Swap(letters));
      event_count_.NotifyAll();
    });
  }

  absl::StatusOr<Progress> Advance(Operation& operation) override {
    if (!replies_.IsReady()) return Progress::kStalled;
    TANDEM_ASSIGN_OR_RETURN(const Letters letters, replies_.Wait());
    std::vector<Signature> signatures(operation.ranks);
    std::vector<const void*> payloads(operation.ranks);
    for (int peer = 0; peer < operation.ranks; ++peer) {
      letters[peer].copy(reinterpret_cast<char*>(&signatures[peer]),
                         sizeof(Signature));
      payloads[peer] = letters[peer].data() + sizeof(Signature);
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

  // Swap looks after the peers while it waits.
  absl::Status CheckPeers() override { return absl::OkStatus(); }

  absl::Status BlameStragglers(const Operation& /*operation*/) override {
    return members_[awaited_].Absent("did not arrive", last_finished_);
  }

  void Fail(const absl::Status& cause) override {
    ended_ = true;
    store_->CompareSet("failure", "", tandem::c10d::EncodeStatus(cause))
        .IgnoreError();
  }

  // An empty letter says goodbye.
  void Close() override {
    ended_ = true;
    for (const Member& peer : members_) {
      store_->QueuePush(Mailbox(rank_, peer.rank), "").IgnoreError();
    }
  }

 private:
  static constexpr size_t kMaxBytes = size_t{4} << 20;

  static std::string Mailbox(int from, int to) {
    return absl::StrFormat("%d>%d", from, to);
  }

  absl::StatusOr<Letters> Swap(const Letters& letters) {
    for (const Member& peer : members_) {
      TANDEM_RETURN_IF_ERROR(
          store_->QueuePush(Mailbox(rank_, peer.rank), letters[peer.rank]));
    }
    Letters replies;
    for (const Member& peer : members_) {
      awaited_ = peer.rank;
      TANDEM_ASSIGN_OR_RETURN(replies.emplace_back(), AwaitLetter(peer));
    }
    return replies;
  }

  absl::StatusOr<std::string> AwaitLetter(const Member& peer) {
    while (!ended_) {
      const bool was_dead = members_[rank_].SeesDead(peer);
      absl::StatusOr<std::string> letter =
          store_->QueuePop(Mailbox(peer.rank, rank_), absl::Milliseconds(50));
      if (letter.ok() ? !letter->empty()
                      : !absl::IsDeadlineExceeded(letter.status())) {
        return letter;
      }
      // A peer that left because of a failure reported it beforehand.
      const absl::StatusOr<std::string> failure =
          store_->Get("failure", absl::ZeroDuration());
      if (failure.ok()) return tandem::c10d::DecodeStatus(*failure);
      if (letter.ok()) return peer.ClosedTooSoon();
      if (was_dead) return peer.Died();
    }
    return absl::CancelledError("the group has ended");
  }

  const int rank_;
  const std::vector<Member> members_;
  const std::shared_ptr<tandem::c10d::Store> store_;
  tandem::c10d::EventCount event_count_;
  tandem::Future<Letters> replies_{Letters()};
  std::optional<Signature> last_finished_;
  std::atomic<int> awaited_ = 0;
  std::atomic<bool> ended_ = false;
  tandem::ThreadPool thread_{1};  // Last, so that it ends first.
};

}  // namespace

tandem::c10d::BackendFactory StoreBackend() {
  return [](tandem::c10d::BackendContext& context)
             -> absl::StatusOr<std::unique_ptr<tandem::c10d::Backend>> {
    TANDEM_ASSIGN_OR_RETURN(const absl::Span<const Member> members,
                            context.members());
    return std::make_unique<Backend>(context.rank(), members, context.store());
  };
}

}  // namespace example
