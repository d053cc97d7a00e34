// Implements Import of allocator/sharing.h: the importer's side of the protocol
// in protocol.h.

#include <algorithm>
#include <cstring>

#include "absl/strings/ascii.h"
#include "absl/strings/escaping.h"
#include "tandem/allocator/backing/host_backing.h"
#include "tandem/allocator/sharing.h"
#include "tandem/allocator/sharing/protocol.h"
#include "tandem/core/os/socket.h"
#include "tandem/core/status.h"

namespace tandem::allocator {
namespace {

using sharing::kHandlePrefix;
using sharing::kIdLength;
using sharing::Reply;
using sharing::Request;

// The two parts of an Offer's handle, as views into it.
struct ParsedHandle {
  std::string_view exporter_id;
  std::string_view token;
};

// Splits `handle` into its parts. Returns InvalidArgument if it is malformed.
absl::StatusOr<ParsedHandle> ParseHandle(std::string_view handle) {
  constexpr size_t kColon = kHandlePrefix.size() + kIdLength;
  if (handle.size() == kColon + 1 + kIdLength &&
      handle.starts_with(kHandlePrefix) && handle[kColon] == ':') {
    const ParsedHandle parsed = {handle.substr(kHandlePrefix.size(), kIdLength),
                                 handle.substr(kColon + 1)};
    if (std::ranges::all_of(parsed.exporter_id, absl::ascii_isxdigit) &&
        std::ranges::all_of(parsed.token, absl::ascii_isxdigit)) {
      return parsed;
    }
  }
  return InvalidArgument("\"%s\" (%d bytes) is not the handle of a block",
                         absl::CHexEscape(std::string(handle.substr(0, 80))),
                         handle.size());
}

// An importer's connection to the exporter, for one block. All its calls share
// one deadline.
class Connection {
 public:
  Connection(Fd socket, std::string_view token, Deadline deadline)
      : socket_(std::move(socket)), deadline_(deadline) {
    token.copy(request_.token.data(), kIdLength);
  }

  // Sends a Request for `offset` and waits for the reply. Returns the
  // exporter's error if the reply carries one.
  absl::StatusOr<Reply> SendRequest(uint64_t offset) {
    request_.offset = offset;
    // Read the reply even if sending fails: an exporter that refuses the
    // connection sends its reason before it closes.
    Send(socket_, sharing::BytesOf(request_), deadline_).IgnoreError();
    Reply reply = {};
    TANDEM_RETURN_IF_ERROR(TranslateSocketError(Receive(
        socket_, {reinterpret_cast<char*>(&reply), sizeof(reply)}, deadline_)));
    if (reply.status_code == 0) return reply;
    return absl::Status(
        static_cast<absl::StatusCode>(reply.status_code),
        {reply.error.data(), strnlen(reply.error.data(), reply.error.size())});
  }

  // Returns the piece of the block that starts at `offset`. The connection owns
  // the piece's descriptor, which is valid until the next call.
  absl::StatusOr<SharedPiece> FetchPiece(size_t offset) {
    TANDEM_ASSIGN_OR_RETURN(const Reply reply, SendRequest(offset));
    absl::StatusOr<Fd> piece = ReceiveFd(socket_, deadline_);
    TANDEM_RETURN_IF_ERROR(TranslateSocketError(piece.status()));
    piece_fd_ = *std::move(piece);
    return SharedPiece{piece_fd_.get(), reply.piece_offset, reply.piece_bytes};
  }

  Fd TakeSocket() && { return std::move(socket_); }

 private:
  // Turns a closed connection into NotFound, and adds context to other errors.
  static absl::Status TranslateSocketError(const absl::Status& status) {
    if (absl::IsUnavailable(status)) {
      return absl::NotFoundError("the offer has ended, or the exporter has");
    }
    return Annotate(status, "waiting for the exporter");
  }

  Fd socket_;
  const Deadline deadline_;
  Request request_ = {};
  Fd piece_fd_;
};

// What an imported Storage owns. Members are destroyed in reverse order, so the
// memory is unmapped before the socket closes and the exporter may reuse the
// block.
struct ImportedMemory {
  Fd socket;
  std::shared_ptr<std::byte> mapping;
};

// Implements Import, apart from prefixing its errors.
absl::StatusOr<Storage> ImportBlock(std::string_view handle,
                                    const Stream& stream, Deadline deadline) {
  TANDEM_ASSIGN_OR_RETURN(const ParsedHandle parsed, ParseHandle(handle));
  absl::StatusOr<Fd> socket =
      ConnectLocal(sharing::SocketName(parsed.exporter_id));
  if (absl::IsUnavailable(socket.status())) {
    return absl::NotFoundError(
        "the offer has ended, or its exporter has; or that is on another host "
        "or in another network namespace");
  }
  TANDEM_RETURN_IF_ERROR(socket.status());
  Connection connection(*std::move(socket), parsed.token, deadline);
  TANDEM_ASSIGN_OR_RETURN(const Reply block,
                          connection.SendRequest(Request::kDescribe));
  const Device device = stream.device();
  if ((block.on_host != 0) != device.has_host_memory()) {
    return InvalidArgument("the block is on %s, and the stream on %s",
                           block.on_host != 0 ? "the host" : "a GPU",
                           device.name());
  }
  if (block.block_bytes > block.shared_bytes) {
    return DataLoss("the exporter shares %d bytes of a block of %d",
                    block.shared_bytes, block.block_bytes);
  }
  ImportedMemory imported;
  if (block.shared_bytes > 0) {
    TANDEM_ASSIGN_OR_RETURN(
        imported.mapping,
        MemoryOf(device).MapShared(
            block.shared_bytes,
            [&](size_t offset) { return connection.FetchPiece(offset); }));
  }
  imported.socket = std::move(connection).TakeSocket();
  std::byte* const data = imported.mapping.get();
  // The deleter has nothing to do: destroying it ends the import.
  return Storage::Wrap(
      data, block.block_bytes, [imported = std::move(imported)] {}, stream);
}

}  // namespace

absl::StatusOr<Storage> Import(std::string_view handle, const Stream& stream,
                               absl::Duration timeout) {
  absl::StatusOr<Storage> storage =
      ImportBlock(handle, stream, Deadline::After(timeout));
  if (!storage.ok()) return Annotate(storage.status(), "Import");
  return storage;
}

}  // namespace tandem::allocator
