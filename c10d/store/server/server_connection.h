// The server's end of a connection, which parses requests, passes them to the
// KeyTable and sends the replies, and the state that all connections share.
// Only tcp_store_server.cc includes this, and only the server's thread runs it.

#ifndef TANDEM_C10D_STORE_SERVER_SERVER_CONNECTION_H_
#define TANDEM_C10D_STORE_SERVER_SERVER_CONNECTION_H_

#include <algorithm>
#include <array>
#include <deque>
#include <memory>
#include <string>
#include <string_view>
#include <utility>

#include "asio/io_context.hpp"
#include "asio/ip/tcp.hpp"
#include "asio/post.hpp"
#include "tandem/c10d/store/journal/table_journal.h"
#include "tandem/c10d/store/server/input_buffer.h"
#include "tandem/c10d/store/server/key_table.h"
#include "tandem/c10d/store/server/transit_allowance.h"
#include "tandem/c10d/store/tcp_store_server.h"
#include "tandem/c10d/store/wire/protocol.h"
#include "tandem/core/os/fd.h"
#include "tandem/core/os/limits.h"
#include "tandem/core/status.h"

namespace tandem::c10d::store_server {

// How many connections beyond max_connections may be open at once. Such an
// excess connection is accepted only so that its client can learn why it is
// refused.
inline constexpr size_t kMaxExcessConnections = 64;

// A connection that has moved no bytes for this long is among the first to be
// evicted when memory is short. See TransitAllowance.
inline constexpr absl::Duration kStallTime = absl::Milliseconds(100);

// An Asio socket or acceptor whose descriptor an Fd owns, so that a child made
// by fork closes it.
template <typename Socket>
class Owned : public Socket {
 public:
  Owned(asio::io_context& io, const asio::ip::tcp& protocol, Fd fd)
      : Socket(io, protocol, fd.get()), fd_(std::move(fd)) {}
  ~Owned() { Close(); }

  const Fd& fd() const { return fd_; }

  // Cancels the pending operations, and closes the descriptor.
  void Close() {
    asio::error_code ignored;
    Socket::release(ignored);
    fd_ = Fd();
  }

 private:
  Fd fd_;
};

// Returns how many connections `ulimit -n` allows. It leaves descriptors for
// the excess connections, and as many again for the rest of the process.
inline int ConnectionsWithinUlimit() {
  const size_t limit = MaxDescriptors();
  return static_cast<int>(limit -
                          std::min(2 * kMaxExcessConnections, limit / 2));
}

class Connection;

// The state that all connections of one server share.
struct ServerState {
  explicit ServerState(const TcpStoreServerOptions& limits)
      : options(limits),
        allowance(limits.max_bytes, kStallTime),
        table(limits.max_bytes) {}

  const TcpStoreServerOptions options;
  // The open connections, not counting the excess ones.
  int connections = 0;
  TransitAllowance allowance;
  // The most recent connections beyond the limit, oldest first.
  std::deque<std::weak_ptr<Connection>> excess_connections;
  KeyTable table;
  std::unique_ptr<TableJournal> journal;  // Null if the server has none.
  // Scratch space for the request being handled, and for reads from sockets.
  protocol::Request request;
  std::array<char, 65536> read_buffer;
};

// The server's end of one client's connection. Its pending Asio handlers own
// it, so it is destroyed when none is left.
//
// It reads only while it has nothing to send, so a client that never reads its
// replies makes the server hold one request and one batch of replies at most.
// Reads go through the shared buffer, so an idle client holds no buffer at all.
// What it does hold is charged to the allowance before it is allocated.
class Connection final : public KeyTable::Client,
                         public TransitAllowance::Holder,
                         public std::enable_shared_from_this<Connection> {
 public:
  // `shortage` is an error if the process had no descriptor for `socket` but
  // its spare one.
  Connection(asio::io_context& io, const asio::ip::tcp& protocol, Fd socket,
             ServerState& state, absl::Status shortage)
      : socket_(io, protocol, std::move(socket)),
        state_(state),
        shortage_(std::move(shortage)),
        is_excess_(!shortage_.ok() ||
                   state.connections >= state.options.max_connections) {
    socket_.non_blocking(true);
    socket_.set_option(asio::ip::tcp::no_delay(true));
    if (!is_excess_) ++state_.connections;
  }
  ~Connection() override { Close(); }

  // Returns whether the connection arrived when max_connections were open, or
  // no descriptor was left.
  bool is_excess() const { return is_excess_; }

  // Closes the socket, cancels any pending wait, frees the buffers and releases
  // the connection's share of the limits. Does nothing if the socket is already
  // closed.
  void Close() {
    if (!socket_.is_open()) return;
    socket_.Close();
    if (!is_excess_) --state_.connections;
    state_.table.Disconnect(*this);
    input_.Clear();
    std::string().swap(output());
    std::string().swap(sending_);
    state_.allowance.Release(*this);
  }

  // Sends replies and handles requests until the socket would block, and
  // arranges to be called again when it is ready.
  void Serve() {
    while (socket_.is_open() && sending_.empty()) {
      if (!output().empty()) {
        if (MustSyncBeforeSending()) {
          ScheduleSync();
          break;
        }
        sending_.swap(output());
        Send();
      } else if (!HandleRequests()) {
        AwaitInput();
        break;
      }
    }
    if (!socket_.is_open()) return;
    // Give back what has been freed, and show that this connection is active.
    if (const absl::Status status = MakeRoom(0); !status.ok()) Refuse(status);
  }

 private:
  // Once this many bytes of replies have built up, they are sent before more
  // requests are handled. One read and one batch of small replies then fit in
  // TransitAllowance::kUnchargedBytes.
  static constexpr size_t kReplyBatchBytes = 16384;

  void OnWoken() override {
    asio::post(socket_.get_executor(),
               [self = shared_from_this()] { self->Serve(); });
  }

  absl::Status MakeRoom(size_t bytes) override {
    return state_.allowance.Charge(*this, input_.size() + output().capacity() +
                                              sending_.capacity() +
                                              awaited_bytes() + bytes);
  }

  void Evict(const absl::Status& reason) override { Refuse(reason); }

  // Returns whether output() could reveal a write that is not yet on the disk.
  // A client can always ask why it was refused, even while syncing fails.
  bool MustSyncBeforeSending() const {
    return state_.options.sync_journal && has_used_keys_ &&
           !state_.journal->is_synced();
  }

  // Arranges to sync the journal and call Serve, unless that is already
  // arranged. Connections that are ready run first, and so share the sync.
  void ScheduleSync() {
    if (std::exchange(awaiting_sync_, true)) return;
    asio::post(socket_.get_executor(), [self = shared_from_this()] {
      self->awaiting_sync_ = false;
      const absl::Status status = self->state_.journal->Sync();
      if (!status.ok()) self->Refuse(status);
      self->Serve();
    });
  }

  // Handles the complete requests in input_, up to one batch of replies.
  // Refuses the client if a request fails. Returns false if there was no
  // complete request.
  bool HandleRequests() {
    size_t used = 0;
    while (used < input_.size() && output().size() < kReplyBatchBytes) {
      const std::string_view rest = input_.view().substr(used);
      const absl::StatusOr<size_t> length =
          protocol::ParseRequest(rest, state_.request, parse_progress_);
      if (length.ok() && *length > rest.size()) break;
      const absl::Status status =
          length.ok() ? Handle(state_.request, rest.substr(0, *length))
                      : length.status();
      if (!status.ok()) {
        Refuse(status);
        return true;
      }
      used += *length;
    }
    input_.RemovePrefix(used);
    return used > 0;
  }

  // Arranges for Read and Serve to run when the socket becomes readable, unless
  // that is already arranged.
  void AwaitInput() {
    if (std::exchange(awaiting_input_, true)) return;
    socket_.async_wait(asio::ip::tcp::socket::wait_read,
                       [self = shared_from_this()](asio::error_code) {
                         self->awaiting_input_ = false;
                         self->Read();
                         self->Serve();
                       });
  }

  // Appends the available bytes to input_, or closes the connection if the
  // client has hung up.
  void Read() {
    asio::error_code error;
    const size_t count =
        socket_.read_some(asio::buffer(state_.read_buffer), error);
    if (error && error != asio::error::would_block) return Close();
    absl::Status status = MakeRoom(count);
    if (status.ok()) status = input_.Append({state_.read_buffer.data(), count});
    if (!status.ok()) Refuse(status);
  }

  // Writes the rest of sending_, and frees it. If the socket does not take it
  // all, arranges for Send and Serve to run when the socket becomes writable.
  void Send() {
    asio::error_code error;
    sent_ += socket_.write_some(asio::buffer(sending_) + sent_, error);
    if (error && error != asio::error::would_block) return Close();
    if (sent_ == sending_.size()) {
      sent_ = 0;
      return std::string().swap(sending_);
    }
    socket_.async_wait(asio::ip::tcp::socket::wait_write,
                       [self = shared_from_this()](asio::error_code) {
                         self->Send();
                         self->Serve();
                       });
  }

  // Passes `request`, which was parsed from `bytes`, to the journal if there is
  // one, and otherwise to the table.
  absl::Status Dispatch(const protocol::Request& request,
                        std::string_view bytes) {
    if (state_.journal != nullptr) {
      return state_.journal->Handle(request, bytes, *this);
    }
    if (request.tag) return InvalidArgument("a tagged write needs a journal");
    return state_.table.Handle(request, *this);
  }

  // Dispatches `request`. An excess connection may only validate and get a
  // refusal key; any other request fails with ResourceExhausted.
  absl::Status Handle(const protocol::Request& request,
                      std::string_view bytes) {
    using protocol::Opcode;
    const bool asks_for_refusal =
        request.opcode == Opcode::kValidate ||
        (request.opcode == Opcode::kGet &&
         request.keys[0].starts_with(protocol::kRefusalPrefix));
    if (!asks_for_refusal) has_used_keys_ = true;
    const bool is_allowed = !is_excess_ || asks_for_refusal;
    // The table sees even an excess connection's PING, since its number names
    // the key under which the refusal is recorded.
    if (is_allowed || request.opcode == Opcode::kPing) {
      TANDEM_RETURN_IF_ERROR(Dispatch(request, bytes));
    }
    if (is_allowed) return absl::OkStatus();
    TANDEM_RETURN_IF_ERROR(shortage_);
    const int limit = state_.options.max_connections;
    return ResourceExhausted(
        "the store has reached its limit of %d connections%s", limit,
        limit == ConnectionsWithinUlimit() ? DescribeDescriptorLimit() : "");
  }

  // Hangs up on the client, and records `reason` for it to ask about.
  void Refuse(const absl::Status& reason) {
    state_.table.RecordRefusal(*this, reason);
    Close();
  }

  Owned<asio::ip::tcp::socket> socket_;
  ServerState& state_;
  const absl::Status shortage_;
  const bool is_excess_;
  InputBuffer input_;
  // Of the incomplete request at the start of input_.
  protocol::ParseProgress parse_progress_;
  bool awaiting_input_ = false;
  bool awaiting_sync_ = false;
  // Whether the client has done more than validate and get refusal keys.
  bool has_used_keys_ = false;
  // The replies that are being sent, if any, and how many of their bytes have
  // gone.
  std::string sending_;
  size_t sent_ = 0;
};

}  // namespace tandem::c10d::store_server

#endif  // TANDEM_C10D_STORE_SERVER_SERVER_CONNECTION_H_
