// Fuzzes the protocol that shares blocks between processes
// (allocator/sharing/protocol.h), over real local sockets. The first byte of
// the input chooses which side is tested; the rest becomes what the other side
// sends.

#include <sys/socket.h>

#include <array>
#include <string>
#include <thread>

#include "tandem/allocator/caching_allocator.h"
#include "tandem/allocator/sharing/protocol.h"
#include "tandem/core/os/memory.h"
#include "tandem/core/os/socket.h"
#include "tandem/core/os/unique_id.h"
#include "tests/fuzz/input.h"

namespace tandem::fuzz {
namespace {

namespace sharing = allocator::sharing;

// Returns a deadline that only a hang should reach.
Deadline TestDeadline() { return Deadline::After(absl::Seconds(10)); }

// Closes the sending half of `socket`, and discards what arrives until the
// other side closes too.
void Drain(const Fd& socket) {
  shutdown(socket.get(), SHUT_WR);
  std::array<char, 1024> ignored;
  while (ReceiveSome(socket, absl::MakeSpan(ignored), TestDeadline()).ok()) {
  }
}

// Sends arbitrary bytes as requests to a real exporter, which must not crash.
void FuzzExporter(Input& input) {
  static const auto& offer = *new allocator::Offer([] {
    const auto memory = allocator::CachingAllocator::Create(
                            Device::Cpu(), {.memory = MemoryKind::kShareable})
                            .value();
    return memory.Export(memory.Allocate(10'000).value()).Wait().value();
  }());
  const std::string handle =
      offer.handle().substr(sharing::kHandlePrefix.size());
  const Fd socket =
      ConnectLocal(sharing::SocketName(handle.substr(0, sharing::kIdLength)))
          .value();
  // Half of the inputs start with the valid token, to get past that check.
  const std::string token =
      input.Next() % 2 == 0 ? handle.substr(sharing::kIdLength + 1) : "";
  Send(socket, token + std::string(input.Take(500)), TestDeadline())
      .IgnoreError();
  Drain(socket);
}

// Runs Import against a fake exporter that sends arbitrary replies. Each reply
// after the first comes with the descriptor of a file of four pages of zeros.
void FuzzImporter(Input& input) {
  static const std::string& id = *new std::string(UniqueId());
  static const Fd& listener =
      *new Fd(ListenLocal(sharing::SocketName(id)).value());
  static const Fd& file =
      *new Fd(CreateMemoryFile("fuzz", 4 * PageSize()).value());
  const std::jthread exporter([&] {
    const Fd socket = AcceptLocal(listener, TestDeadline()).value();
    for (int replies = 0; replies < 4 && !input.empty(); ++replies) {
      // Fuzz only the first 48 bytes, which cover the numeric fields. The rest
      // of a reply is the text of an error.
      sharing::Reply reply = {};
      input.Take(48).copy(reinterpret_cast<char*>(&reply), 48);
      Send(socket, sharing::BytesOf(reply), TestDeadline()).IgnoreError();
      if (replies > 0) SendFd(socket, file.get(), TestDeadline()).IgnoreError();
    }
    Drain(socket);
  });
  const auto block = allocator::Import(
      absl::StrFormat("%s%s:%s", sharing::kHandlePrefix, id, id));
  // If the import succeeded, every page of the block must be readable.
  for (size_t offset = 0; block.ok() && offset < block->size();
       offset += PageSize()) {
    Require(static_cast<const volatile char*>(block->data())[offset] == 0);
  }
}

}  // namespace

void Fuzz(Input input) {
  input.Next() % 2 == 0 ? FuzzExporter(input) : FuzzImporter(input);
}

}  // namespace tandem::fuzz
