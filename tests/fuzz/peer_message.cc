// Fuzzes the code that parses what a rank reads from its peers: the failure
// detector's messages, the signatures in Gloo's headers, the message headers of
// sends, and the greeting on a new connection. The first byte of the input
// picks one of the four.

#include <array>
#include <vector>

#include "tandem/c10d/matching/message_matcher.h"
#include "tandem/c10d/net/failure_detector_protocol.h"
#include "tandem/c10d/net/peer_sockets.h"
#include "tests/fuzz/input.h"

namespace tandem::fuzz {
namespace {

// Feeds the input to the failure detector's parser in pieces. Every signature
// that the parser accepts must be safe to describe.
void FuzzFailureDetectorMessages(Input& input) {
  c10d::failure_detector::PeerStateParser parser;
  while (!input.empty() && parser.Add(input.TakeSome())) {
  }
  for (const c10d::Signature& note : parser.notes) {
    Require(IsValid(note.dtype()) && !note.Describe().empty());
  }
}

// Compares two arbitrary signatures. They must agree exactly if they are equal,
// unless they are of an uneven all-to-all, and any error must blame some rank.
void FuzzSignatures(Input& input) {
  const std::array signatures = {input.Next<c10d::Signature>(),
                                 input.Next<c10d::Signature>()};
  const absl::Status status = CheckAgreement(signatures);
  Require(!signatures[0].is_shared() ||
          status.ok() == (signatures[0] == signatures[1]));
  Require(status.ok() || !c10d::RanksAtFault(status).empty());
}

// Links whose incoming bytes, for any peer, come from the fuzzer's input in
// pieces of arbitrary size. They accept no writes, and end when the input does.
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

// Runs arbitrary receives, one at a time, as rank 0 of 3. A receive that is
// still unfinished when the input ends must be reported as having lost its
// peer.
void FuzzMessageMatcher(Input& input) {
  ScriptedLinks links(input);
  c10d::MessageMatcher matcher(links, 0, 3);
  while (!input.empty()) {
    // The buffer is on the heap, where the sanitiser catches an overrun of one
    // byte.
    std::vector<std::byte> buffer(input.Next() % 8);
    const std::array peers = {1, 2, c10d::kAnyRank};
    c10d::Operation receive = {
        .transfers = {{false, peers[input.Next() % 3], input.Next() % 3,
                       DType::kFloat32, absl::MakeSpan(buffer)}}};
    matcher.Begin(receive);
    absl::StatusOr<c10d::Progress> progress = c10d::Progress::kMoved;
    while (progress.ok() && *progress != c10d::Progress::kDone &&
           !input.empty()) {
      // Consume a byte so that the loop ends. A message that is too large to
      // buffer stalls the receive without reading, as it would until a real
      // deadline.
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
      return FuzzFailureDetectorMessages(input);
    case 1:
      return FuzzSignatures(input);
    case 2:
      return FuzzMessageMatcher(input);
    default:
      // A greeting must be accepted only if it starts with the secret, here
      // "s".
      const std::string greeting(input.Take());
      Require(!c10d::ParseGreeting(greeting, "s") || greeting.starts_with("s"));
  }
}

}  // namespace tandem::fuzz
