// The interface between ProcessGroup and the code that moves its bytes.

#ifndef TANDEM_C10D_BACKEND_H_
#define TANDEM_C10D_BACKEND_H_

#include <cstddef>
#include <functional>
#include <memory>
#include <string>
#include <string_view>
#include <vector>

#include "absl/status/status.h"
#include "absl/status/statusor.h"
#include "absl/types/span.h"
#include "tandem/c10d/doorbell.h"
#include "tandem/c10d/member.h"
#include "tandem/c10d/signature.h"
#include "tandem/core/deadline.h"
#include "tandem/core/storage.h"

namespace tandem::c10d {

// One collective, validated and packed.
struct Operation {
  Signature signature;
  std::byte* data = nullptr;  // Contiguous.
  size_t bytes = 0;
};

enum class Progress {
  kStalled,  // Nothing can be done until a peer acts.
  kMoved,
  kDone,  // The operation's bytes will not be touched again.
};

// Moves the bytes of one group.
//
// A backend is a state machine, and needs no thread: the group advances it from
// whichever thread is at hand. The group also does the validation, packing,
// ordering, waiting and deadlines. It makes one call at a time, except to the
// const methods and to the doorbell, and no call may block or throw.
class Backend {
 public:
  virtual ~Backend() = default;

  virtual std::string_view name() const = 0;

  // Returns Unimplemented for what the backend cannot do. It is then not begun.
  virtual absl::Status Supports(const Signature& /*signature*/) const {
    return absl::OkStatus();
  }

  // Memory on which the backend is fastest.
  virtual Allocator allocator() const { return {}; }

  // Rings when a stalled operation may be able to move, or a peer has failed.
  virtual Doorbell& doorbell() = 0;

  // Makes `operation` the current one, after the last is done. It stays valid
  // until it is done or Fail is called.
  virtual void Begin(const Operation& operation) = 0;

  // Does a bounded amount of the current operation. It must compare all ranks'
  // signatures before it uses their data, and fail as CheckAgreement does.
  virtual absl::StatusOr<Progress> Advance() = 0;

  // Returns an error if a peer has failed, died or closed. That fails only an
  // operation that is still stalled afterwards, since the peer may have done
  // its part first. After Close, a peer that has closed too is no error.
  virtual absl::Status CheckPeers() = 0;

  // Names the ranks that a stalled operation waits for, and where each was last
  // seen.
  virtual std::string DescribeStragglers() = 0;

  // Ends the group for good: makes sure that nothing, in this process or
  // another, touches the current operation's bytes again, and tells the peers
  // `cause`.
  virtual void Fail(const absl::Status& cause) = 0;

  // Tells the peers that this rank will begin nothing more.
  virtual void Close() = 0;
};

// What a backend is given while its group is being created.
class BackendContext {
 public:
  virtual ~BackendContext() = default;

  virtual int rank() const = 0;
  virtual absl::Span<const Member> members() const = 0;  // By rank.

  // When creation must have ended.
  virtual Deadline deadline() const = 0;

  // Gives `value` to every rank through the store, and returns each one's, by
  // rank. Every rank must call it equally often. It fails if any rank gives up.
  virtual absl::StatusOr<std::vector<std::string>> Exchange(
      std::string_view value) = 0;
};

// Runs on every rank once all have arrived. The context does not outlive it.
using BackendFactory =
    std::function<absl::StatusOr<std::unique_ptr<Backend>>(BackendContext&)>;

}  // namespace tandem::c10d

#endif  // TANDEM_C10D_BACKEND_H_
