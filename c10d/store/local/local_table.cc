#include "tandem/c10d/store/local/local_table.h"

#include <algorithm>
#include <atomic>
#include <string>
#include <utility>

#include "absl/cleanup/cleanup.h"
#include "tandem/c10d/store/client/grace_period.h"
#include "tandem/c10d/store/wire/protocol.h"
#include "tandem/core/futex.h"
#include "tandem/core/status.h"

namespace tandem::c10d {
namespace {

// The client on whose behalf other users' requests are replayed. Its replies
// are discarded.
class ReplayClient final : public KeyTable::Client {
  void OnWoken() override {}
};

// Calls `visit` with each request in `bytes`, both parsed and as its own bytes.
// Stops at the first error; a malformed or incomplete request is DataLoss.
absl::Status ForEachRequest(
    std::string_view bytes,
    absl::FunctionRef<absl::Status(const protocol::Request&, std::string_view)>
        visit) {
  protocol::Request request;
  while (!bytes.empty()) {
    const size_t length =
        protocol::ParseRequest(bytes, request).value_or(SIZE_MAX);
    if (length > bytes.size()) return DataLoss("a request is malformed");
    TANDEM_RETURN_IF_ERROR(visit(request, bytes.substr(0, length)));
    bytes.remove_prefix(length);
  }
  return absl::OkStatus();
}

}  // namespace

// Both ends of a connection to a LocalTable: a StoreConnection whose Send runs
// the requests at once, and the KeyTable::Client that collects their replies.
class LocalTable::Connection final : public StoreConnection,
                                     private KeyTable::Client {
 public:
  explicit Connection(std::shared_ptr<LocalTable> owner)
      : owner_(std::move(owner)) {}
  ~Connection() override {
    const MutexLock lock(owner_->mutex_);
    owner_->table_.Disconnect(*this);
  }

  absl::Status Send(std::string_view requests) override {
    return owner_->Transact(LockDeadline(),
                            [&] { return owner_->Serve(requests, *this); });
  }

  void Interrupt() override {
    interrupted_.store(true);
    OnWoken();
  }

 private:
  // Returns the deadline for taking the file's lock. It allows at least
  // GracePeriod(), so that a call with a zero timeout can still read the file.
  Deadline LockDeadline() const { return WithGracePeriod(deadline()); }

  void OnWoken() override {
    woken_.store(1);
    tandem::internal::FutexWakeAll(woken_);
  }

  // Refills unread_ from the table's output for this client, if it is empty.
  // Returns whether there is anything to read.
  bool TakeReplies() {
    if (unread_.empty()) {
      const MutexLock lock(owner_->mutex_);
      replies_ = std::exchange(output(), {});
      unread_ = replies_;
    }
    return !unread_.empty();
  }

  absl::StatusOr<bool> AwaitReply() override {
    const Stopwatch waited;
    for (woken_.store(0); !TakeReplies(); woken_.store(0)) {
      if (interrupted_.load()) return Cancelled("interrupted");
      if (deadline().Expired()) return false;
      // Other users of a journal cannot wake this thread, and may be on other
      // hosts, so poll the file at growing intervals.
      const Deadline next_poll =
          owner_->journal_ == nullptr
              ? Deadline::Never()
              : Deadline::After(std::clamp(waited.Elapsed() / 8,
                                           absl::Microseconds(100),
                                           absl::Milliseconds(50)));
      tandem::internal::FutexWait(woken_, 0, std::min(deadline(), next_poll));
      TANDEM_RETURN_IF_ERROR(owner_->Refresh(LockDeadline()));
    }
    return true;
  }

  absl::StatusOr<size_t> ReceiveSome(absl::Span<char> buffer) override {
    if (!TakeReplies()) return absl::InternalError("a request got no reply");
    const size_t count = unread_.copy(buffer.data(), buffer.size());
    unread_.remove_prefix(count);
    return count;
  }

  const std::shared_ptr<LocalTable> owner_;
  // The replies last taken from the table, and the end of them that is not yet
  // read.
  std::string replies_;
  std::string_view unread_;
  // A futex word, which becomes 1 when a wait ends or is interrupted.
  std::atomic<uint32_t> woken_ = 0;
  std::atomic<bool> interrupted_ = false;
};

std::unique_ptr<ConnectionPool> LocalTable::NewConnectionPool(
    std::shared_ptr<LocalTable> table) {
  return std::make_unique<ConnectionPool>([table = std::move(table)](Deadline) {
    return std::make_unique<Connection>(table);
  });
}

LocalTable::LocalTable(std::unique_ptr<Journal> journal)
    : journal_(std::move(journal)) {}

LocalTable::~LocalTable() {
  if (journal_ == nullptr || journal_->is_inherited()) return;
  // If the lock cannot be had, this user stays counted, and the file will later
  // be taken as abandoned. Closing the file releases the lock.
  constexpr absl::Duration kLockTimeout = absl::Seconds(5);
  if (!Journal::RetryUntilLocked(Deadline::After(kLockTimeout), [&] {
         return journal_->TryLock();
       }).ok()) {
    return;
  }
  journal_->RemoveUser(/*store_is_empty=*/Replay().ok() && table_.empty())
      .IgnoreError();
}

absl::Status LocalTable::Refresh(Deadline deadline) {
  return Transact(deadline, absl::OkStatus);
}

absl::Status LocalTable::Transact(Deadline deadline,
                                  absl::FunctionRef<absl::Status()> body) {
  if (journal_ == nullptr) {
    const MutexLock lock(mutex_);
    return body();
  }
  return Journal::RetryUntilLocked(deadline, [&]() -> absl::StatusOr<bool> {
    const MutexLock lock(mutex_);
    TANDEM_ASSIGN_OR_RETURN(const bool locked, journal_->TryLock());
    if (!locked) return false;
    const absl::Cleanup unlock = [&] { journal_->Unlock(); };
    TANDEM_RETURN_IF_ERROR(Replay());
    TANDEM_RETURN_IF_ERROR(body());
    return true;
  });
}

absl::Status LocalTable::Replay() {
  TANDEM_ASSIGN_OR_RETURN(const std::string requests, journal_->ReadNew());
  ReplayClient others;
  // Every client must start with a VALIDATE, which is a Request's default
  // opcode.
  TANDEM_RETURN_IF_ERROR(table_.Handle({.number = protocol::kMagic}, others));
  const absl::Cleanup disconnect = [&] { table_.Disconnect(others); };
  return ForEachRequest(
      requests, [&](const protocol::Request& request, std::string_view) {
        // A request that fails here also failed for the user that logged it, so
        // the tables stay equal.
        table_.Handle(request, others).IgnoreError();
        others.output().clear();
        return absl::OkStatus();
      });
}

absl::Status LocalTable::Serve(std::string_view requests,
                               KeyTable::Client& client) {
  return ForEachRequest(
      requests, [&](const protocol::Request& request, std::string_view bytes) {
        if (journal_ != nullptr && protocol::Writes(request.opcode)) {
          TANDEM_RETURN_IF_ERROR(journal_->Append(bytes));
        }
        return table_.Handle(request, client);
      });
}

}  // namespace tandem::c10d
