// Fuzzes the code that parses what a rank reads from its peers: the failure
// detector's messages, the signatures and headers of collectives, the message
// headers of sends, the framing of a stream, and the handshake. The first byte
// of the input picks one.

#include <array>
#include <memory>
#include <vector>

#include "tandem/c10d/matching/message_matcher.h"
#include "tandem/c10d/net/backend/executor.h"
#include "tandem/c10d/net/connection/handshake.h"
#include "tandem/c10d/net/failure/failure_protocol.h"
#include "tandem/c10d/net/transport/framed_stream.h"
#include "tests/fuzz/input.h"

namespace tandem::fuzz {
namespace {

using c10d::net::Channel;
using c10d::net::Message;

// Feeds the input to rank 0 of 12 in pieces, from two peers. All that it passes
// on must be well formed, and all that it has accepted must be safe to
// describe.
void FuzzFailureProtocol(Input& input) {
  std::vector<c10d::Member> members(12);
  for (int rank = 0; rank < 12; ++rank) members[rank].rank = rank;
  c10d::net::FailureProtocol neighbour(members, 3,
                                       [](int, std::string_view) {});
  c10d::net::FailureProtocol protocol(
      members, 0, [&](int peer, std::string_view bytes) {
        Require(peer != 3 || neighbour.OnBytes(0, bytes));
      });
  protocol.AddLink(3);
  while (!input.empty()) {
    const int peer = 1 + input.Next() % 2;
    if (protocol.OnBytes(peer, input.TakeSome())) continue;
    Require(!protocol.failure().ok() && !neighbour.failure().ok());
    break;
  }
  protocol.ReportSilentLinks();
  Require(absl::IsDeadlineExceeded(protocol.BlameStragglers({}, std::nullopt)));
}

// A listing that parses must survive a round trip, and a Hello may pass only
// with the secret and a rank of the group.
void FuzzHandshake(Input& input) {
  const std::string secret(c10d::net::kSecretBytes, 's');
  const auto hello = input.Next<c10d::net::Hello>();
  if (hello.Check(secret, 1, 3).ok()) {
    Require(std::string(hello.secret.begin(), hello.secret.end()) == secret &&
            (hello.from == 0 || hello.from == 2));
  }
  if (const auto listing = c10d::net::Listing::Parse(input.Take());
      listing.ok()) {
    const auto again = c10d::net::Listing::Parse(listing->Serialize());
    Require(again.ok() && again->Serialize() == listing->Serialize());
  }
}

// A stream whose incoming bytes come from the fuzzer's input, in pieces of
// arbitrary size.
class ScriptedStream final : public c10d::net::ByteStream {
 public:
  explicit ScriptedStream(Input& input) : input_(input) {}

  absl::StatusOr<size_t> Write(absl::Span<const iovec> /*pieces*/) override {
    return 0;
  }
  absl::StatusOr<size_t> Read(absl::Span<const iovec> pieces) override {
    if (input_.empty()) return absl::UnavailableError("");
    const size_t limit = input_.Next();
    size_t count = 0;
    for (const iovec& piece : pieces) {
      count += input_.Take(std::min(limit - count, piece.iov_len))
                   .copy(static_cast<char*>(piece.iov_base), piece.iov_len);
    }
    return count;
  }
  uint32_t PrepareToSleep(bool /*writes*/, bool /*reads*/) override {
    return 0;
  }
  const Fd& socket() const override { return socket_; }
  bool IsFlushed() const override { return true; }

 private:
  Input& input_;
  Fd socket_;
};

// Receives messages into buffers on the heap, where the sanitiser catches an
// overrun of one byte. Each must complete, fail as damaged, or meet the end.
void FuzzFramedStream(Input& input) {
  c10d::net::FramedStream framed;
  framed.set_stream(std::make_unique<ScriptedStream>(input));
  while (true) {
    std::vector<std::byte> buffer(1 +
                                  input.Next() * (input.Next() % 2 * 99 + 1));
    Message receive = {1, Channel::kCollectives, false, absl::MakeSpan(buffer)};
    framed.Post(receive);
    while (!receive.done) {
      const absl::Status status = framed.Poll().status();
      Require(status.ok() || absl::IsDataLoss(status));
      if (!status.ok() || !framed.end(/*sends=*/false).ok()) return;
    }
  }
}

// Completes every send at once, and fills every receive from the fuzzer's
// input.
class ScriptedTransport final : public c10d::net::Transport {
 public:
  explicit ScriptedTransport(Input& input) : input_(input) {}

  void Post(Message& message) override {
    if (!message.sends) {
      std::ranges::fill(message.bytes, std::byte());
      input_.TakeSome().copy(reinterpret_cast<char*>(message.bytes.data()),
                             message.bytes.size());
    }
    message.done = true;
  }
  absl::StatusOr<bool> Poll(Channel /*channel*/) override { return false; }
  absl::Status CheckLink(int /*peer*/, Channel /*channel*/,
                         bool /*sends*/) override {
    return absl::OkStatus();
  }
  void PrepareToSleep(Channel /*channel*/) override {}
  void Flush(Deadline /*deadline*/) override {}
  void Abort() override {}

 private:
  Input& input_;
};

// Runs an average as rank 0, whose peers' headers are arbitrary. With all its
// messages complete, it must end at once, in success or in an error that
// blames.
void FuzzCollectiveHeaders(Input& input) {
  const int ranks = input.Next() % 2 == 0 ? 2 : 9;
  std::vector<float> values(input.Next() % 2 == 0 ? 1 : 3000);
  const c10d::Bytes tensor(reinterpret_cast<std::byte*>(values.data()),
                           values.size() * sizeof(float));
  const c10d::Operation operation = {
      .signature = {.count = values.size(),
                    .kind = c10d::OpKind::kAllReduce,
                    .op_code = static_cast<uint8_t>(ReduceOp::kAverage)},
      .ranks = ranks,
      .input = tensor,
      .output = tensor};
  ScriptedTransport transport(input);
  c10d::net::Executor executor(transport,
                               std::make_shared<c10d::algorithms::Topology>(
                                   c10d::algorithms::Topology::Flat(ranks)),
                               0);
  executor.Begin(operation);
  const absl::StatusOr<c10d::Progress> progress = executor.Advance();
  Require(progress.ok() ? *progress == c10d::Progress::kDone
                        : absl::IsDataLoss(progress.status()) ||
                              !c10d::RanksAtFault(progress.status()).empty());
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

  size_t Write(int /*peer*/, c10d::Bytes /*bytes*/,
               c10d::Bytes /*next*/) override {
    return 0;
  }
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
  constexpr std::array kTargets = {FuzzFailureProtocol,   FuzzSignatures,
                                   FuzzMessageMatcher,    FuzzHandshake,
                                   FuzzCollectiveHeaders, FuzzFramedStream};
  kTargets[input.Next() % kTargets.size()](input);
}

}  // namespace tandem::fuzz
