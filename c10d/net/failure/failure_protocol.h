#ifndef TANDEM_C10D_NET_FAILURE_FAILURE_PROTOCOL_H_
#define TANDEM_C10D_NET_FAILURE_FAILURE_PROTOCOL_H_

#include <cstddef>
#include <cstdint>
#include <functional>
#include <map>
#include <optional>
#include <string>
#include <string_view>
#include <utility>
#include <vector>

#include "absl/container/flat_hash_map.h"
#include "absl/container/flat_hash_set.h"
#include "absl/status/status.h"
#include "absl/types/span.h"
#include "tandem/c10d/operation.h"

namespace tandem::c10d::net {

// What one rank knows of its peers' fates, and how it spreads that knowledge.
// It has no socket, thread or clock: FailureDetector supplies those, and the
// simulator runs it without them.
//
// A rank has links to a few peers. News that concerns everyone floods: a rank
// that hears it for the first time repeats it on all its links, and on any link
// that it gains later. Failures, deaths and the search for stragglers flood. A
// close is told only to the rank's own links, since every rank closes in the
// end, and floods of that would cost each rank N messages.
//
// Thread-compatible.
class FailureProtocol {
 public:
  // Sends `bytes` on the link to `peer`, after all that was sent before.
  using Sender = std::function<void(int peer, std::string_view bytes)>;

  // A message of the detector's user, which is not forwarded.
  struct Note {
    int sender;
    std::string bytes;
  };

  // The most bytes in a note or in an encoded failure.
  static constexpr size_t kMaxMessageBytes = 1016;

  // `members` must outlive this object.
  FailureProtocol(absl::Span<const Member> members, int rank, Sender send)
      : members_(members), rank_(rank), send_(std::move(send)) {}

  // Adds a link to `peer`, and returns true, unless there is or was one.
  bool AddLink(int peer);

  // Each of these handles an event on a link. OnBytes takes its
  // bytes in pieces of any size, and returns false if they break the protocol,
  // which is a failure. OnRefusal is for a peer that had left before the link
  // was made, and OnUnreachable for one that the network no longer reaches.
  // OnOwnError is for a link that this rank lacks the means to make.
  bool OnBytes(int peer, std::string_view bytes);
  void OnHangUp(int peer);
  void OnRefusal(int peer);
  void OnUnreachable(int peer, std::string_view reason);
  void OnOwnError(const absl::Status& error);

  // Takes `peer` to have closed, unless it is known to have died. Call it some
  // time after OnRefusal, when news of a death would have arrived.
  void AssumeClosed(int peer);

  void ReportFailure(const absl::Status& cause);
  void ReportClose();
  void SendNote(int peer, std::string_view bytes);
  std::vector<Note> TakeNotes() { return std::exchange(notes_, {}); }

  // Sets the answer to the question of how far this rank has got.
  void SetLastCollective(const Signature& signature) { last_ = signature; }

  // The search for stragglers. Ask floods the question of who has not issued
  // `operation`. Each rank answers on the link by which it was asked, and
  // floods its own name if it is behind. Some time after was_asked() becomes
  // true, call ReportSilentLinks, which floods the peers that have not
  // answered.
  void Ask(const Operation& operation);
  bool was_asked() const { return asked_for_.has_value(); }
  void ReportSilentLinks();

  // Returns whether every peer that remains has answered this rank directly.
  bool HaveAllAnswered() const;

  // Returns the result of the search: see FailureDetector::BlameStragglers.
  absl::Status BlameStragglers(const Operation& operation,
                               const std::optional<Signature>& last_seen) const;

  // The first failure that another rank has reported or that a link has shown.
  const absl::Status& failure() const { return failure_; }
  // The rank of the first death that this rank has heard of.
  std::optional<int> first_death() const { return first_death_; }

  bool HasDied(int peer) const { return dead_.contains(peer); }
  bool HasClosed(int peer) const;
  // Returns whether `peer` has died, has closed, or has refused a link.
  bool HasLeft(int peer) const;

  // Implements FailureDetector::ExplainLeaving.
  absl::Status ExplainLeaving(int peer) const;

 private:
  enum class Topic : uint8_t;

  struct Link {
    bool is_silent() const { return is_open && !has_answered && !has_closed; }

    std::string unread;  // The start of a message.
    bool is_open = true;
    bool has_closed = false;
    bool is_close_assumed = false;
    bool has_answered = false;
    std::optional<Signature> last_seen;  // From its answer.
  };

  // Returns a message: its topic, a 16-bit length, and `bytes`.
  static std::string Encode(Topic topic, std::string_view bytes = {});

  // Handles one whole message, and returns whether it is well formed.
  bool Handle(int peer, Topic topic, std::string_view bytes);

  // Sends `message` on every link, now and when one is added.
  void Flood(const std::string& message);

  // Each of these records a piece of news, and floods it if it is new.
  void LearnOfFailure(const absl::Status& cause);
  void LearnOfDeath(int rank);
  void LearnOfQuestion(uint64_t collectives);
  void LearnOfSilence(int rank);
  void LearnOfLag(int rank, const std::optional<Signature>& last_seen);

  const absl::Span<const Member> members_;
  const int rank_;
  const Sender send_;

  absl::flat_hash_map<int, Link> links_;
  std::string flooded_;  // All the messages that a new link must be sent.
  std::vector<Note> notes_;
  std::optional<Signature> last_;

  absl::Status failure_;
  bool has_flooded_failure_ = false;
  absl::flat_hash_set<int> dead_;
  std::optional<int> first_death_;

  // How many collectives a rank must have issued so as not to be behind.
  std::optional<uint64_t> asked_for_;
  // The ranks that are reported silent, and those that report themselves behind
  // with the last collective that each has issued.
  absl::flat_hash_set<int> silent_;
  std::map<int, std::optional<Signature>> behind_;
};

}  // namespace tandem::c10d::net

#endif  // TANDEM_C10D_NET_FAILURE_FAILURE_PROTOCOL_H_
