// Fuzzes the code that parses an RPC peer's bytes: FrameParser, the Reader
// that decodes the values in a frame, and Tally.

#include "tandem/c10d/rpc/codec.h"
#include "tandem/c10d/rpc/wire/frame.h"
#include "tandem/c10d/rpc/wire/tally.h"
#include "tests/fuzz/input.h"

namespace tandem::fuzz {
namespace {

namespace rpc = c10d::rpc;

// The parser's limit on a frame, in bytes. Half of it is enough for a blob.
constexpr size_t kLimit = 1 << 17;

// Decodes `message` as tensors and nested containers. If that succeeds, checks
// that every tensor fits in its storage.
void ReadValues(rpc::internal::Message message) {
  rpc::Reader reader(std::move(message), 0, nullptr);
  std::vector<Tensor> tensors;
  std::map<std::string, std::optional<std::pair<int8_t, std::vector<float>>>>
      table;
  reader.Read(tensors, table);
  if (!reader.Finish().ok()) return;
  for (const Tensor& tensor : tensors) {
    Require(tensor.nbytes() <= tensor.storage().size());
  }
}

// Merges `bytes` into a tally, and checks that doing so again adds nothing.
void MergeTally(std::string_view bytes) {
  rpc::internal::Tally tally(/*size=*/21);
  tally.Add(20);
  tally.Merge(bytes);
  Require(tally.Contains(20) && !tally.Merge(bytes));
}

}  // namespace

// The first byte chooses what the rest is: the body of a message that has one
// blob, or a stream of frames.
void Fuzz(Input input) {
  if (input.Next() % 2 == 0) {
    return ReadValues({std::string(input.Take()),
                       {Allocator().Allocate(kLimit / 2).value()}});
  }
  rpc::internal::FrameParser parser(kLimit, {});
  while (!input.empty()) {
    const absl::Span<char> destination = parser.destination();
    Require(!destination.empty() && destination.size() <= kLimit);
    auto frame =
        parser.Advance(input.Take(destination.size())
                           .copy(destination.data(), destination.size()));
    if (!frame.ok()) return;
    if (!*frame) continue;
    Require((*frame)->blobs.size() == (*frame)->entries.size());
    Require((*frame)->credit.window <= rpc::internal::kReplyWindow);
    MergeTally((*frame)->body);
    ReadValues({std::move((*frame)->body), std::move((*frame)->blobs)});
  }
}

}  // namespace tandem::fuzz
