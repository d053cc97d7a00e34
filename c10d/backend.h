// The interface between ProcessGroup and the code that moves its bytes.
// examples/custom_backend implements it.

#ifndef TANDEM_C10D_BACKEND_H_
#define TANDEM_C10D_BACKEND_H_

#include <functional>
#include <memory>
#include <optional>
#include <string>
#include <string_view>
#include <vector>

#include "absl/status/status.h"
#include "absl/status/statusor.h"
#include "absl/types/span.h"
#include "tandem/c10d/doorbell.h"     // IWYU pragma: export
#include "tandem/c10d/event_count.h"  // IWYU pragma: export
#include "tandem/c10d/member.h"       // IWYU pragma: export
#include "tandem/c10d/operation.h"    // IWYU pragma: export
#include "tandem/c10d/store/store.h"  // IWYU pragma: export
#include "tandem/core/deadline.h"
#include "tandem/core/storage.h"

namespace tandem::c10d {

enum class Progress {
  kStalled,  // Nothing can be done until a peer acts.
  kMoved,
  kQueued,  // All of it is on Backend::stream().
  kDone,    // The operation's bytes will not be touched again.
};

// Moves the bytes of one group.
//
// A backend is a state machine, and needs no thread: the group advances it from
// whichever thread is at hand. The group also does the validation, packing,
// staging, ordering, waiting and deadlines. It makes one call at a time, except
// to the const methods and to the doorbell. No call may throw, and only the
// last three may block, for a bounded time.
//
// One collective is in progress at a time, beside any number of transfers.
class Backend {
 public:
  virtual ~Backend() = default;

  virtual std::string_view name() const = 0;

  // Returns Unimplemented for what the backend cannot do. It is then not begun.
  // Every backend must take OpKind::kRefused.
  virtual absl::Status Supports(const Operation& /*operation*/) const {
    return absl::OkStatus();
  }

  // Memory on which the backend is fastest.
  virtual Allocator allocator() const { return {}; }

  // For a backend that works on a device: its stream, which never changes. Its
  // bytes are that device's, and are ready in that stream's order. Each
  // operation is then begun once the last is kQueued, and is advanced again,
  // until it is kDone, when the stream has passed it.
  virtual Stream stream() const { return {}; }

  // Tells such a backend of an operation during the call that issues it, which
  // may be long before it is begun.
  virtual void Expect(Operation& /*operation*/) {}

  // Rings when a stalled operation may be able to move, or a peer has failed.
  virtual EventCount& doorbell() = 0;

  // `operation` stays valid until it is done or Fail is called.
  virtual void Begin(Operation& operation) = 0;

  // Does a bounded amount of it. A collective must pass CheckAgreement, and a
  // transfer CheckFit, before it is done; on the host, before any data is used.
  virtual absl::StatusOr<Progress> Advance(Operation& operation) = 0;

  // Whether the last Advance of a transfer has done all that advancing the
  // others would. That spares the group a call for each, however many are
  // pending.
  virtual bool AreTransfersQuiet() { return false; }

  // Returns an error if a peer has failed or died, or has closed although an
  // operation in progress needs it. That fails the group only if nothing moves
  // afterwards, since the peer may have done its part first.
  virtual absl::Status CheckPeers() = 0;

  // Whether that peer is known to have died or closed the group. Regroup asks,
  // after Fail, so as not to wait for it.
  virtual bool HasLeft(int /*rank*/) const { return false; }

  // Called once, when `operation` is overdue. Returns DeadlineExceeded for the
  // ranks that hold it up: see Member::Absent.
  virtual absl::Status BlameStragglers(const Operation& operation) = 0;

  // Ends the group for good: makes sure that nothing, in this process or
  // another, touches any operation's bytes again, and tells the peers `cause`.
  // On a device, work may touch them until Close and its stream have passed.
  virtual void Fail(const absl::Status& cause) = 0;

  // Tells the peers that this rank will begin nothing more. It comes once,
  // perhaps after Fail, and only CheckPeers follows it.
  virtual void Close() = 0;
};

// What a backend is given while its group is being created. It lasts until
// the factory returns, and is thread-compatible.
class BackendContext {
 public:
  virtual ~BackendContext() = default;

  virtual int rank() const = 0;
  virtual int size() const = 0;

  // By rank. The first call reads them from the store.
  virtual absl::StatusOr<absl::Span<const Member>> members() = 0;

  // When creation must have ended.
  virtual Deadline deadline() const = 0;

  // Gives `value` to every rank through the store, and returns each one's, by
  // rank. Every rank must call it equally often. It fails if any rank gives up.
  virtual absl::StatusOr<std::vector<std::string>> Exchange(
      std::string_view value) = 0;

  // Keys that only this group sees. The backend deletes those that it sets.
  virtual std::shared_ptr<Store> store() const = 0;

  // The host at which the ranks met, if the environment named it.
  virtual std::optional<std::string> store_host() const = 0;
};

// Runs on every rank once all have arrived. The context does not outlive it.
using BackendFactory =
    std::function<absl::StatusOr<std::unique_ptr<Backend>>(BackendContext&)>;

}  // namespace tandem::c10d

#endif  // TANDEM_C10D_BACKEND_H_
