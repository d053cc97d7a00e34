#include "tandem/allocator/sharing/exporter.h"

#include <poll.h>
#include <sys/eventfd.h>

#include <map>
#include <optional>
#include <string>
#include <vector>

#include "absl/time/clock.h"
#include "tandem/allocator/sharing/protocol.h"
#include "tandem/core/os/memory.h"
#include "tandem/core/os/socket.h"
#include "tandem/core/os/unique_id.h"
#include "tandem/core/status.h"
#include "tandem/core/threading/thread.h"

namespace tandem::allocator {
namespace {

using sharing::Reply;
using sharing::Request;

// An importer asks one thing at a time, so a reply always fits its socket. One
// importer thus never makes another wait.
Deadline AtOnce() { return Deadline::After(absl::ZeroDuration()); }

absl::StatusOr<Fd> NewEventFd() {
  return Fd::FromCall(eventfd(0, EFD_CLOEXEC | EFD_NONBLOCK), "eventfd");
}

void SendError(const Fd& socket, const absl::Status& error) {
  Reply reply = {.status_code = static_cast<int32_t>(error.code())};
  MessageOf(error).copy(reply.error.data(), reply.error.size());
  Send(socket, sharing::BytesOf(reply), AtOnce()).IgnoreError();
}

}  // namespace

class Exporter::Server {
 public:
  // `backing` is alive whenever one of its blocks is held here.
  static absl::StatusOr<std::shared_ptr<Server>> Create(Backing& backing) {
    auto server = std::shared_ptr<Server>(new Server(backing));
    TANDEM_ASSIGN_OR_RETURN(server->listener_,
                            ListenLocal(sharing::SocketName(server->id_)));
    TANDEM_ASSIGN_OR_RETURN(server->wake_, NewEventFd());
    TANDEM_ASSIGN_OR_RETURN(server->spare_, NewEventFd());
    return server;
  }

  const std::string& id() const { return id_; }

  // Returns false if it has stopped.
  bool Add(const std::string& token, const Storage& block) {
    const MutexLock lock(mutex_);
    if (!stopped_) offers_.emplace(token, block);
    return !stopped_;
  }

  void Withdraw(const std::string& token) {
    Storage block;  // Dropped after the lock.
    const MutexLock lock(mutex_);
    block = std::move(offers_.extract(token).mapped());
    if (offers_.empty()) eventfd_write(wake_.get(), 1);
  }

  // Serves until there is no offer and no importer.
  void Run() {
    while (!StopIfIdle()) {
      std::vector<pollfd> waits;
      waits.reserve(importers_.size() + 2);
      for (const Importer& importer : importers_) {
        waits.push_back({importer.socket.get(), POLLIN});
      }
      waits.push_back({wake_.get(), POLLIN});
      waits.push_back({listener_.get(), POLLIN});
      if (poll(waits.data(), waits.size(), -1) < 0) {
        absl::SleepFor(kRetryInterval);
        continue;
      }
      for (size_t i = importers_.size(); i-- > 0;) {
        if (waits[i].revents == 0 || Serve(importers_[i])) continue;
        std::swap(importers_[i], importers_.back());
        importers_.pop_back();
      }
      eventfd_t ignored = 0;
      eventfd_read(wake_.get(), &ignored);
      if (waits.back().revents != 0) Accept();
    }
  }

 private:
  // After the kernel has run short of something.
  static constexpr absl::Duration kRetryInterval = absl::Milliseconds(10);

  struct Importer {
    Fd socket;
    std::optional<Storage> block;
  };

  explicit Server(Backing& backing) : backing_(backing) {}

  bool StopIfIdle() {
    const MutexLock lock(mutex_);
    return stopped_ = offers_.empty() && importers_.empty();
  }

  void Accept() {
    absl::StatusOr<Fd> socket = AcceptLocal(listener_, AtOnce());
    if (socket.ok()) return importers_.push_back({*std::move(socket)});
    if (absl::IsDeadlineExceeded(socket.status())) return;
    // Out of descriptors. The spare one makes room to tell the importer so.
    spare_ = Fd();
    if (const auto refused = AcceptLocal(listener_, AtOnce()); refused.ok()) {
      SendError(*refused, Annotate(socket.status(), "the exporter"));
    } else {
      absl::SleepFor(kRetryInterval);
    }
    spare_ = NewEventFd().value_or(Fd());
  }

  // Answers one request. Returns false if the connection has ended.
  bool Serve(Importer& importer) {
    Request request = {};
    if (!Receive(importer.socket,
                 {reinterpret_cast<char*>(&request), sizeof(request)}, AtOnce())
             .ok()) {
      return false;
    }
    const absl::Status status = Answer(importer, request);
    if (!status.ok()) SendError(importer.socket, status);
    return true;
  }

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
      return Send(importer.socket, sharing::BytesOf(reply), AtOnce());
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
              Send(importer.socket, sharing::BytesOf(reply), AtOnce()));
          return SendFd(importer.socket, piece.fd, AtOnce());
        });
  }

  Backing& backing_;
  const std::string id_ = UniqueId();
  Fd listener_;
  Fd wake_;

  // Only Run touches these.
  Fd spare_;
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
    thread.detach();  // Importers may outlast every object here.
    server_ = server;
  }
  return Offer(std::shared_ptr<const std::string>(
      new std::string(absl::StrFormat("%s%s:%s", sharing::kHandlePrefix,
                                      server->id(), token)),
      [server, token](const std::string* handle) {
        delete handle;
        server->Withdraw(token);
      }));
}

}  // namespace tandem::allocator
