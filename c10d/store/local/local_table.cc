#include "tandem/c10d/store/local/local_table.h"

#include <algorithm>
#include <atomic>
#include <string>
#include <utility>

#include "absl/cleanup/cleanup.h"
#include "tandem/c10d/store/wire/protocol.h"
#include "tandem/core/futex.h"
#include "tandem/core/status.h"

namespace tandem::c10d {
namespace {

// Stands for the other processes, whose replies no one reads.
class Absent final : public KeyTable::Client {
  void OnWoken() override {}
};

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
  // A call with no time to wait for a key may still wait its turn at the file.
  Deadline LockDeadline() const {
    return std::max(deadline(), Deadline::After(kGrace));
  }

  void OnWoken() override {
    woken_.store(1);
    tandem::internal::FutexWakeAll(woken_);
  }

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
      // Other processes wake no one, and may be on other hosts.
      const Deadline next_look =
          owner_->journal_ == nullptr
              ? Deadline::Never()
              : Deadline::After(std::clamp(waited.Elapsed() / 8,
                                           absl::Microseconds(100),
                                           absl::Milliseconds(50)));
      tandem::internal::FutexWait(woken_, 0, std::min(deadline(), next_look));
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
  std::string replies_;
  std::string_view unread_;  // The end of replies_.
  std::atomic<uint32_t> woken_ = 0;
  std::atomic<bool> interrupted_ = false;
};

std::unique_ptr<ConnectionPool> LocalTable::Pool(
    std::shared_ptr<LocalTable> table) {
  return std::make_unique<ConnectionPool>([table = std::move(table)](Deadline) {
    return std::make_unique<Connection>(table);
  });
}

LocalTable::LocalTable(std::unique_ptr<Journal> journal)
    : journal_(std::move(journal)) {}

LocalTable::~LocalTable() {
  if (journal_ == nullptr) return;
  // If this fails, the file counts as abandoned.
  constexpr absl::Duration kPatience = absl::Seconds(5);
  if (!Journal::Retry(Deadline::After(kPatience), [&] {
         return journal_->TryLock();
       }).ok()) {
    return;
  }
  journal_->Leave(/*store_is_empty=*/Replay().ok() && table_.empty())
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
  return Journal::Retry(deadline, [&]() -> absl::StatusOr<bool> {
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
  Absent others;
  TANDEM_RETURN_IF_ERROR(table_.Handle({.number = protocol::kMagic}, others));
  const absl::Cleanup disconnect = [&] { table_.Disconnect(others); };
  return ForEachRequest(
      requests, [&](const protocol::Request& request, std::string_view) {
        // One that fails here failed in its own process too.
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
