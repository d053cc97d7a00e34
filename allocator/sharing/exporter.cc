#include "tandem/allocator/sharing/exporter.h"

#include <poll.h>
#include <sys/eventfd.h>

#include <map>
#include <optional>
#include <string>
#include <vector>

#include "absl/time/clock.h"
#include "tandem/allocator/sharing/protocol.h"
#include "tandem/core/fork/fork.h"
#include "tandem/core/os/memory.h"
#include "tandem/core/os/socket.h"
#include "tandem/core/os/unique_id.h"
#include "tandem/core/status.h"
#include "tandem/core/threading/thread.h"

namespace tandem::allocator {
namespace {

using sharing::Reply;
using sharing::Request;

// Returns a deadline that has already passed, with which the server's socket
// calls never block, so that one importer cannot make another wait. That is
// enough: an importer sends one request at a time, so a reply always fits its
// socket's buffer.
Deadline NoWait() { return Deadline::After(absl::ZeroDuration()); }

absl::StatusOr<Fd> NewEventFd() {
  return Fd::FromCall(eventfd(0, EFD_CLOEXEC | EFD_NONBLOCK), "eventfd");
}

// Sends a Reply that carries `error`, whose message is cut to fit. Ignores a
// failure to send.
void SendError(const Fd& socket, const absl::Status& error) {
  Reply reply = {.status_code = static_cast<int32_t>(error.code())};
  MessageOf(error).copy(reply.error.data(), reply.error.size());
  Send(socket, sharing::BytesOf(reply), NoWait()).IgnoreError();
}

}  // namespace

// Serves importers on a local socket.
//
// One detached thread calls Run, and does all the socket I/O. Any thread may
// call Add and Withdraw; `mutex_` guards what they share with Run. A block is
// kept alive by its entry in `offers_`, and by each importer that has asked for
// it.
//
// The server stops permanently when it has no offer and no importer. The next
// Export then starts a new server, with a new id.
class Exporter::Server {
 public:
  // Creates a server that is listening, but has no thread yet. It uses
  // `backing` only while it holds one of its blocks, which keeps the backing
  // alive.
  static absl::StatusOr<std::shared_ptr<Server>> Create(Backing& backing) {
    auto server = std::shared_ptr<Server>(new Server(backing));
    TANDEM_ASSIGN_OR_RETURN(server->listener_,
                            ListenLocal(sharing::SocketName(server->id_)));
    TANDEM_ASSIGN_OR_RETURN(server->wake_fd_, NewEventFd());
    TANDEM_ASSIGN_OR_RETURN(server->spare_fd_, NewEventFd());
    return server;
  }

  const std::string& id() const { return id_; }

  // Offers `block` under `token`. Returns false, and does nothing, if the
  // server has stopped.
  bool Add(const std::string& token, const Storage& block) {
    const MutexLock lock(mutex_);
    if (!stopped_) offers_.emplace(token, block);
    return !stopped_;
  }

  // Ends the offer under `token`. Importers that already have the block keep
  // it.
  void Withdraw(const std::string& token) {
    Storage block;  // Declared first, so that it is freed after unlocking.
    const MutexLock lock(mutex_);
    block = std::move(offers_.extract(token).mapped());
    if (offers_.empty()) eventfd_write(wake_fd_.get(), 1);
  }

  // Serves requests until there is no offer and no importer.
  void Run() {
    while (!StopIfIdle()) {
      std::vector<pollfd> poll_fds;
      poll_fds.reserve(importers_.size() + 2);
      for (const Importer& importer : importers_) {
        poll_fds.push_back({importer.socket.get(), POLLIN});
      }
      poll_fds.push_back({wake_fd_.get(), POLLIN});
      poll_fds.push_back({listener_.get(), POLLIN});
      if (poll(poll_fds.data(), poll_fds.size(), -1) < 0) {
        absl::SleepFor(kRetryInterval);
        continue;
      }
      // Go backwards, so that removing an importer leaves the indices of those
      // still to be visited unchanged.
      for (size_t i = importers_.size(); i-- > 0;) {
        if (poll_fds[i].revents == 0 || Serve(importers_[i])) continue;
        std::swap(importers_[i], importers_.back());
        importers_.pop_back();
      }
      eventfd_t ignored = 0;
      eventfd_read(wake_fd_.get(), &ignored);
      if (poll_fds.back().revents != 0) Accept();
    }
  }

 private:
  // How long to sleep after poll or accept has failed for lack of a kernel
  // resource.
  static constexpr absl::Duration kRetryInterval = absl::Milliseconds(10);

  // One connection from an importing process.
  struct Importer {
    Fd socket;
    // Set by the first request that has a valid token.
    std::optional<Storage> block;
  };

  explicit Server(Backing& backing) : backing_(backing) {}

  // Marks the server as stopped if it has no offer and no importer, and returns
  // whether it did.
  bool StopIfIdle() {
    const MutexLock lock(mutex_);
    return stopped_ = offers_.empty() && importers_.empty();
  }

  // Accepts one waiting importer, or refuses it if this process has no
  // descriptor left.
  void Accept() {
    absl::StatusOr<Fd> socket = AcceptLocal(listener_, NoWait());
    if (socket.ok()) return importers_.push_back({*std::move(socket)});
    if (absl::IsDeadlineExceeded(socket.status())) return;
    // The process is out of descriptors. Close the spare one, to accept the
    // connection for long enough to tell the importer so.
    spare_fd_ = Fd();
    if (const auto refused = AcceptLocal(listener_, NoWait()); refused.ok()) {
      SendError(*refused, Annotate(socket.status(), "the exporter"));
    } else {
      absl::SleepFor(kRetryInterval);
    }
    spare_fd_ = NewEventFd().value_or(Fd());
  }

  // Reads and answers one request. Returns false if the connection has ended.
  bool Serve(Importer& importer) {
    Request request = {};
    if (!Receive(importer.socket,
                 {reinterpret_cast<char*>(&request), sizeof(request)}, NoWait())
             .ok()) {
      return false;
    }
    const absl::Status status = Answer(importer, request);
    if (!status.ok()) SendError(importer.socket, status);
    return true;
  }

  // Sends the reply to `request`, and the descriptor if it asks for a piece.
  // Returns any error for the caller to send.
  absl::Status Answer(Importer& importer, const Request& request) {
    if (!importer.block) {
      const MutexLock lock(mutex_);
      const auto offer =
          offers_.find({request.token.begin(), request.token.end()});
      if (offer == offers_.end()) {
        return absl::NotFoundError(
            "the offer has ended, or the handle is damaged");
      }
      importer.block = offer->second;
    }
    const Storage& block = *importer.block;
    Reply reply = {
        .on_host = block.stream().device().has_host_memory(),
        .block_bytes = block.size(),
        .shared_bytes = RoundUp(block.size(), backing_.share_unit())};
    if (request.offset == Request::kDescribe) {
      return Send(importer.socket, sharing::BytesOf(reply), NoWait());
    }
    if (request.offset >= reply.shared_bytes ||
        request.offset % backing_.share_unit() != 0) {
      return InvalidArgument("no page of the block starts at %d",
                             request.offset);
    }
    return backing_.Share(
        static_cast<std::byte*>(block.data()) + request.offset,
        reply.shared_bytes - request.offset,
        [&](const SharedPiece& piece) -> absl::Status {
          reply.piece_offset = piece.offset;
          reply.piece_bytes = piece.bytes;
          TANDEM_RETURN_IF_ERROR(
              Send(importer.socket, sharing::BytesOf(reply), NoWait()));
          return SendFd(importer.socket, piece.fd, NoWait());
        });
  }

  Backing& backing_;
  const std::string id_ = UniqueId();
  Fd listener_;
  // An eventfd that wakes Run when the last offer is withdrawn.
  Fd wake_fd_;

  // Only Run's thread uses these two members.
  Fd spare_fd_;  // Reserves a descriptor for Accept to refuse importers with.
  std::vector<Importer> importers_;

  Mutex mutex_;
  std::map<std::string, Storage> offers_ ABSL_GUARDED_BY(mutex_);  // By token.
  bool stopped_ ABSL_GUARDED_BY(mutex_) = false;
};

absl::StatusOr<Offer> Exporter::Export(const Storage& block) {
  const std::string token = UniqueId();
  const MutexLock lock(mutex_);
  std::shared_ptr<Server> server = server_.lock();
  if (server == nullptr || !server->Add(token, block)) {
    TANDEM_ASSIGN_OR_RETURN(server, Server::Create(backing_));
    server->Add(token, block);
    TANDEM_ASSIGN_OR_RETURN(
        std::thread thread,
        StartThread("tandem-export", [server] { server->Run(); }));
    // Importers may outlive this Exporter, so nothing joins the thread.
    thread.detach();
    server_ = server;
  }
  // Dropping the last copy of the Offer withdraws it.
  return Offer(std::shared_ptr<const std::string>(
      new std::string(absl::StrFormat("%s%s:%s", sharing::kHandlePrefix,
                                      server->id(), token)),
      [server, token, stamp = ForkStamp()](const std::string* handle) {
        delete handle;
        if (!stamp.inherited()) server->Withdraw(token);
      }));
}

}  // namespace tandem::allocator
