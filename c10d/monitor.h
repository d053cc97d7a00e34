#ifndef TANDEM_C10D_MONITOR_H_
#define TANDEM_C10D_MONITOR_H_

#include <cstdint>
#include <deque>
#include <string>
#include <string_view>
#include <vector>

#include "absl/status/status.h"
#include "absl/status/statusor.h"
#include "absl/types/span.h"
#include "tandem/c10d/backend.h"
#include "tandem/core/os/fd.h"

namespace tandem::c10d {

// Learns what becomes of a rank's peers, for backends whose library cannot tell
// a death from a close, nor pass on a cause.
//
// It has a TCP connection of its own to each peer, so it does not depend on the
// store, and nothing queues behind a large transfer. It has no thread, and
// never blocks once it is connected.
//
// Thread-compatible.
class Monitor {
 public:
  // A longer cause is cut to this many bytes.
  static constexpr size_t kMaxMessageBytes = 1016;

  static absl::StatusOr<Monitor> Connect(BackendContext& context,
                                         const std::string& address);

  absl::Span<const Member> members() const { return members_; }

  // Takes in the news. Returns the failure that a peer reported, or else the
  // death of one.
  absl::Status Poll();

  // As of the last Poll.
  bool HasClosed(int rank) const { return peers_[rank].closed; }
  std::deque<Signature>& NotesFrom(int rank) { return peers_[rank].notes; }

  void ReportFailure(const absl::Status& cause);
  void ReportClose();
  void SendNote(int rank, const Signature& note);

 private:
  enum class Topic : uint8_t { kFailure, kClose, kNote };

  // What precedes the bytes of each message.
  struct Head {
    Topic topic;
    uint8_t code;  // Of a failure.
    uint16_t bytes;
  };

  struct Peer {
    Fd socket;  // Until it hangs up.
    std::string input;
    std::string output;
    std::deque<Signature> notes;
    bool closed = false;
  };

  Monitor(absl::Span<const Member> members, std::vector<Fd> sockets);

  void Post(int rank, Topic topic, std::string_view bytes,
            absl::StatusCode code = {});
  static void Flush(Peer& peer);
  void Read(int rank);
  bool Handle(Peer& peer, const Head& head, std::string_view bytes);

  std::vector<Member> members_;
  std::vector<Peer> peers_;  // By rank.
  absl::Status failure_;
  absl::Status death_;
};

}  // namespace tandem::c10d

#endif  // TANDEM_C10D_MONITOR_H_
