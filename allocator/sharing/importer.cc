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

struct Address {
  std::string_view exporter_id;
  std::string_view token;
};

absl::StatusOr<Address> ParseHandle(std::string_view handle) {
  constexpr size_t kColon = kHandlePrefix.size() + kIdLength;
  if (handle.size() == kColon + 1 + kIdLength &&
      handle.starts_with(kHandlePrefix) && handle[kColon] == ':') {
    const Address address = {handle.substr(kHandlePrefix.size(), kIdLength),
                             handle.substr(kColon + 1)};
    if (std::ranges::all_of(address.exporter_id, absl::ascii_isxdigit) &&
        std::ranges::all_of(address.token, absl::ascii_isxdigit)) {
      return address;
    }
  }
  return InvalidArgument("\"%s\" (%d bytes) is not the handle of a block",
                         absl::CHexEscape(std::string(handle.substr(0, 80))),
                         handle.size());
}

// One importer's end of the protocol.
class Connection {
 public:
  Connection(Fd socket, std::string_view token, Deadline deadline)
      : socket_(std::move(socket)), deadline_(deadline) {
    token.copy(request_.token.data(), kIdLength);
  }

  absl::StatusOr<Reply> Ask(uint64_t offset) {
    request_.offset = offset;
    // An exporter that refuses the connection has said why, so read on.
    Send(socket_, sharing::BytesOf(request_), deadline_).IgnoreError();
    Reply reply = {};
    TANDEM_RETURN_IF_ERROR(Explain(Receive(
        socket_, {reinterpret_cast<char*>(&reply), sizeof(reply)}, deadline_)));
    if (reply.status_code == 0) return reply;
    return absl::Status(
        static_cast<absl::StatusCode>(reply.status_code),
        {reply.error.data(), strnlen(reply.error.data(), reply.error.size())});
  }

  absl::StatusOr<SharedPiece> Fetch(size_t offset) {
    TANDEM_ASSIGN_OR_RETURN(const Reply reply, Ask(offset));
    absl::StatusOr<Fd> piece = ReceiveFd(socket_, deadline_);
    TANDEM_RETURN_IF_ERROR(Explain(piece.status()));
    piece_ = *std::move(piece);
    return SharedPiece{piece_.get(), reply.piece_offset, reply.piece_bytes};
  }

  Fd TakeSocket() && { return std::move(socket_); }

 private:
  static absl::Status Explain(const absl::Status& status) {
    if (absl::IsUnavailable(status)) {
      return absl::NotFoundError("the offer has ended, or the exporter has");
    }
    return Annotate(status, "waiting for the exporter");
  }

  Fd socket_;
  const Deadline deadline_;
  Request request_ = {};
  Fd piece_;
};

// In this order, so that the memory is unmapped before the exporter hears.
struct Hold {
  Fd socket;
  std::shared_ptr<std::byte> mapping;
};

absl::StatusOr<Storage> ImportBlock(std::string_view handle,
                                    const Stream& stream, Deadline deadline) {
  TANDEM_ASSIGN_OR_RETURN(const Address address, ParseHandle(handle));
  absl::StatusOr<Fd> socket =
      ConnectLocal(sharing::SocketName(address.exporter_id));
  if (absl::IsUnavailable(socket.status())) {
    return absl::NotFoundError(
        "the offer has ended, or its exporter has; or that is on another host "
        "or in another network namespace");
  }
  TANDEM_RETURN_IF_ERROR(socket.status());
  Connection connection(*std::move(socket), address.token, deadline);
  TANDEM_ASSIGN_OR_RETURN(const Reply block,
                          connection.Ask(Request::kDescribe));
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
  Hold hold;
  if (block.shared_bytes > 0) {
    TANDEM_ASSIGN_OR_RETURN(hold.mapping, MemoryOf(device).MapShared(
                                              block.shared_bytes,
                                              [&](size_t offset) {
                                                return connection.Fetch(offset);
                                              }));
  }
  hold.socket = std::move(connection).TakeSocket();
  std::byte* const data = hold.mapping.get();
  return Storage::Wrap(
      data, block.block_bytes, [hold = std::move(hold)] {}, stream);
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
