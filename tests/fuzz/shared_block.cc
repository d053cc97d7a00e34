// What an exporter and an importer read from each other, over real local
// sockets.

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

Deadline Soon() { return Deadline::After(absl::Seconds(10)); }

void Drain(const Fd& socket) {
  shutdown(socket.get(), SHUT_WR);
  std::array<char, 1024> ignored;
  while (ReceiveSome(socket, absl::MakeSpan(ignored), Soon()).ok()) {
  }
}

void PlayTheImporter(Input& input) {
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
  const std::string token =
      input.Next() % 2 == 0 ? handle.substr(sharing::kIdLength + 1) : "";
  Send(socket, token + std::string(input.Take(500)), Soon()).IgnoreError();
  Drain(socket);
}

void PlayTheExporter(Input& input) {
  static const std::string& id = *new std::string(UniqueId());
  static const Fd& listener =
      *new Fd(ListenLocal(sharing::SocketName(id)).value());
  static const Fd& file =
      *new Fd(CreateMemoryFile("fuzz", 4 * PageSize()).value());
  const std::jthread exporter([&] {
    const Fd socket = AcceptLocal(listener, Soon()).value();
    for (int replies = 0; replies < 4 && !input.empty(); ++replies) {
      // Most of a reply is the text of an error.
      sharing::Reply reply = {};
      input.Take(48).copy(reinterpret_cast<char*>(&reply), 48);
      Send(socket, sharing::BytesOf(reply), Soon()).IgnoreError();
      if (replies > 0) SendFd(socket, file.get(), Soon()).IgnoreError();
    }
    Drain(socket);
  });
  const auto block = allocator::Import(
      absl::StrFormat("%s%s:%s", sharing::kHandlePrefix, id, id));
  // Every byte that an import gives must be there to read.
  for (size_t offset = 0; block.ok() && offset < block->size();
       offset += PageSize()) {
    Require(static_cast<const volatile char*>(block->data())[offset] == 0);
  }
}

}  // namespace

void Fuzz(Input input) {
  input.Next() % 2 == 0 ? PlayTheImporter(input) : PlayTheExporter(input);
}

}  // namespace tandem::fuzz
