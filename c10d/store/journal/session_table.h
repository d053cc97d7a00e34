#ifndef TANDEM_C10D_STORE_JOURNAL_SESSION_TABLE_H_
#define TANDEM_C10D_STORE_JOURNAL_SESSION_TABLE_H_

#include <cstddef>
#include <cstdint>
#include <memory>
#include <optional>
#include <set>
#include <string>
#include <string_view>
#include <utility>

#include "absl/container/node_hash_map.h"
#include "absl/functional/function_ref.h"
#include "absl/status/status.h"
#include "tandem/c10d/store/server/key_table.h"
#include "tandem/c10d/store/wire/protocol.h"

namespace tandem::c10d {

// Remembers the last tagged write of each client session and its outcome, so
// that a write which arrives twice is applied once. See protocol::WriteTag.
//
// The table is bounded, so it forgets the sessions that wrote longest ago. To
// tell a new session from a forgotten one, it numbers all tagged writes in the
// order in which they are applied: that number is a write's position. A tag
// carries a position that its client had seen before it first sent the write.
// If no write after that position has been forgotten, then a write that is not
// in the table has never been applied.
//
// Thread-compatible.
class SessionTable {
 public:
  static constexpr size_t kMaxSessions = 16384;

  // Outcomes of more than kSmallOutcomeBytes may take kMaxLargeOutcomeBytes in
  // all. Beyond that the oldest of them are forgotten, but never the newest.
  static constexpr size_t kSmallOutcomeBytes = 512;
  static constexpr size_t kMaxLargeOutcomeBytes = size_t{32} << 20;

  // What became of a write. Journals hold the values of Kind.
  struct Outcome {
    enum class Kind : uint8_t {
      kForgotten = 0,
      kReplied = 1,    // `bytes` is the reply, which may be empty.
      kInBarrier = 2,  // `bytes` is the key of a barrier that has not opened.
    };
    Kind kind = Kind::kForgotten;
    std::string_view bytes;
  };

  // A session's last write.
  struct LastWrite {
    uint64_t session = 0;
    uint64_t sequence = 0;
    uint64_t position = 0;
  };

  // `keys` must outlive this object, which waits in it for barriers to open.
  explicit SessionTable(KeyTable& keys) : keys_(keys) {}

  // The position of the latest write, and of the latest forgotten session's.
  uint64_t position() const { return position_; }
  uint64_t forgotten_position() const { return forgotten_position_; }

  // Returns an upper bound on the size of the sessions in a snapshot.
  size_t bytes() const { return 64 * sessions_.size() + outcome_bytes_; }

  // Returns nullopt if the write with `tag` has certainly not been applied.
  // Otherwise returns its outcome, which is valid until the table changes.
  std::optional<Outcome> Find(const protocol::WriteTag& tag) const;

  // Records that a write is being applied. Its outcome counts as forgotten
  // until SetOutcome is called.
  void Insert(const LastWrite& write);

  // Sets the outcome of the write that has just been inserted for `session`.
  // kInBarrier turns into kReplied when the barrier opens, even if no client is
  // connected then and the key is deleted afterwards.
  void SetOutcome(uint64_t session, const Outcome& outcome);

  // Calls `visit` for each session, oldest first, and stops at the first error.
  absl::Status ForEach(
      absl::FunctionRef<absl::Status(const LastWrite&, const Outcome&)> visit)
      const;

  // Sets the two positions to those of a snapshot.
  void RestorePositions(uint64_t position, uint64_t forgotten_position) {
    position_ = position;
    forgotten_position_ = forgotten_position;
  }

 private:
  // Waits in the KeyTable for a barrier to open, on behalf of a session.
  struct BarrierWaiter final : KeyTable::Client {
    explicit BarrierWaiter(KeyTable& table) : keys(table) {}
    ~BarrierWaiter() override { keys.Disconnect(*this); }
    void OnWoken() override { has_opened = true; }

    KeyTable& keys;
    bool has_opened = false;
  };

  struct Session {
    Outcome outcome() const;
    // Returns what the outcome counts for. A waiter has two more copies of its
    // barrier's key.
    size_t cost() const { return bytes.size() * (waiter == nullptr ? 1 : 3); }

    LastWrite write;
    Outcome::Kind kind = Outcome::Kind::kForgotten;
    std::string bytes;
    std::unique_ptr<BarrierWaiter> waiter;  // Null unless kind is kInBarrier.
  };

  // Pairs of a position and a session id, so the oldest session comes first.
  using ByAge = std::set<std::pair<uint64_t, uint64_t>>;

  void ForgetOutcome(Session& session);
  void Erase(uint64_t id);

  KeyTable& keys_;
  uint64_t position_ = 0;
  uint64_t forgotten_position_ = 0;
  absl::node_hash_map<uint64_t, Session> sessions_;
  // All sessions, and the sum of their costs.
  ByAge by_age_;
  size_t outcome_bytes_ = 0;
  // The same for the sessions that cost more than kSmallOutcomeBytes.
  ByAge large_by_age_;
  size_t large_outcome_bytes_ = 0;
};

}  // namespace tandem::c10d

#endif  // TANDEM_C10D_STORE_JOURNAL_SESSION_TABLE_H_
