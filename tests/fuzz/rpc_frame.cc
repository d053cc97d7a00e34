// What an agent reads from a peer: frames, and the values in them.

#include "tandem/c10d/rpc/codec.h"
#include "tandem/c10d/rpc/wire/frame.h"
#include "tests/fuzz/input.h"

namespace tandem::fuzz {
namespace {

namespace rpc = c10d::rpc;

constexpr size_t kLimit = 1 << 17;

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

}  // namespace

void Fuzz(Input input) {
  if (input.Next() % 2 == 0) {
    return ReadValues({std::string(input.Take()),
                       {Allocator().Allocate(kLimit / 2).value()}});
  }
  rpc::internal::FrameParser parser(kLimit, {});
  while (!input.empty()) {
    const absl::Span<char> room = parser.room();
    Require(!room.empty() && room.size() <= kLimit);
    auto frame =
        parser.Advance(input.Take(room.size()).copy(room.data(), room.size()));
    if (!frame.ok()) return;
    if (!*frame) continue;
    Require((*frame)->blobs.size() == (*frame)->entries.size());
    ReadValues({std::move((*frame)->body), std::move((*frame)->blobs)});
  }
}

}  // namespace tandem::fuzz
