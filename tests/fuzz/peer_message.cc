// What a rank reads from its peers: the failure detector's messages, the
// signatures in Gloo's headers, the envelopes of sends, and the greeting on a
// new connection.

#include <array>
#include <vector>

#include "tandem/c10d/matching/message_matcher.h"
#include "tandem/c10d/net/failure_detector_protocol.h"
#include "tandem/c10d/net/peer_sockets.h"
#include "tests/fuzz/input.h"

namespace tandem::fuzz {
namespace {

void ReadMonitor(Input& input) {
  c10d::failure_detector::PeerStateParser heard;
  while (!input.empty() && heard.Add(input.TakeSome())) {
  }
  for (const c10d::Signature& note : heard.notes) {
    Require(IsValid(note.dtype()) && !note.Describe().empty());
  }
}

void ReadSignatures(Input& input) {
  const std::array signatures = {input.Next<c10d::Signature>(),
                                 input.Next<c10d::Signature>()};
  const absl::Status status = CheckAgreement(signatures);
  Require(!signatures[0].is_shared() ||
          status.ok() == (signatures[0] == signatures[1]));
  Require(status.ok() || !c10d::RanksAtFault(status).empty());
}

class ScriptedLinks final : public c10d::Links {
 public:
  explicit ScriptedLinks(Input& input) : input_(input) {}

  size_t Write(int /*peer*/, c10d::Bytes /*bytes*/) override { return 0; }
  size_t Read(int /*peer*/, c10d::Bytes bytes) override {
    return input_.Take(std::min<size_t>(input_.Next(), bytes.size()))
        .copy(reinterpret_cast<char*>(bytes.data()), bytes.size());
  }
  bool HasEnded(int /*peer*/, bool /*sends*/) const override {
    return input_.empty();
  }

 private:
  Input& input_;
};

void ReadEnvelopes(Input& input) {
  ScriptedLinks links(input);
  c10d::MessageMatcher matcher(links, 0, 3);
  while (!input.empty()) {
    // On the heap, where a byte too many is caught.
    std::vector<std::byte> room(input.Next() % 8);
    const std::array peers = {1, 2, c10d::kAnyRank};
    c10d::Operation receive = {
        .transfers = {{false, peers[input.Next() % 3], input.Next() % 3,
                       DType::kFloat32, absl::MakeSpan(room)}}};
    matcher.Begin(receive);
    absl::StatusOr<c10d::Progress> progress = c10d::Progress::kMoved;
    while (progress.ok() && *progress != c10d::Progress::kDone &&
           !input.empty()) {
      // A message that is too large to set aside stalls it until the deadline.
      input.Next();
      progress = matcher.Advance(receive);
    }
    if (!progress.ok()) return;
    if (*progress != c10d::Progress::kDone) {
      Require(matcher.FindLostPeer().has_value() || receive.transfers[0].done);
    }
  }
}

}  // namespace

void Fuzz(Input input) {
  switch (input.Next() % 4) {
    case 0:
      return ReadMonitor(input);
    case 1:
      return ReadSignatures(input);
    case 2:
      return ReadEnvelopes(input);
    default:
      const std::string greeting(input.Take());
      Require(!c10d::ParseGreeting(greeting, "s") || greeting.starts_with("s"));
  }
}

}  // namespace tandem::fuzz
