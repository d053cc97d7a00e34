#include "tandem/c10d/rpc/transport/link.h"

#include <netinet/in.h>
#include <netinet/tcp.h>
#include <sys/epoll.h>
#include <sys/socket.h>

#include <algorithm>
#include <atomic>
#include <cerrno>
#include <utility>

#include "tandem/allocator/caching_allocator.h"

namespace tandem::c10d::rpc::internal {
namespace {

// An idle link to a host that has vanished then breaks within a minute. A local
// socket refuses these options, and does not need them.
void KeepAlive(const Fd& socket) {
  const auto set = [&](int level, int option, int value) {
    setsockopt(socket.get(), level, option, &value, sizeof(value));
  };
  set(SOL_SOCKET, SO_KEEPALIVE, 1);
  set(IPPROTO_TCP, TCP_KEEPIDLE, 30);
  set(IPPROTO_TCP, TCP_KEEPINTVL, 5);
  set(IPPROTO_TCP, TCP_KEEPCNT, 6);
}

}  // namespace

// Once the link has closed, the peer may hold blobs that it can no longer give
// back. So from then on no page is reused or returned; they end with the file.
class Link::Pool final : public PagedBacking {
 public:
  explicit Pool(std::shared_ptr<allocator::SharedBacking> file)
      : file_(std::move(file)) {}

  Layout layout() const override { return file_->layout(); }
  absl::Status Commit(size_t offset, size_t bytes) override {
    return file_->Commit(offset, bytes);
  }
  void Release(size_t offset, size_t bytes) override {
    if (!is_abandoned) file_->Release(offset, bytes);
  }

  std::atomic<bool> is_abandoned = false;

 private:
  const std::shared_ptr<allocator::SharedBacking> file_;
};

absl::StatusOr<std::shared_ptr<Link>> Link::Create(Connection connection,
                                                   size_t limit,
                                                   const Allocator& heap,
                                                   int epoll, uint64_t tag) {
  const auto file = connection.own_pool;
  std::shared_ptr<Link> link(
      new Link(std::move(connection), limit, heap, epoll, tag));
  if (file != nullptr) {
    link->pool_ = std::make_shared<Pool>(file);
    TANDEM_ASSIGN_OR_RETURN(link->pooled_,
                            allocator::CachingAllocator::Create(
                                Device::Cpu(), {.backing = link->pool_}));
  }
  KeepAlive(link->socket_);
  epoll_event event = {EPOLLIN, {.u64 = tag}};
  if (epoll_ctl(epoll, EPOLL_CTL_ADD, link->socket_.get(), &event) != 0) {
    return SystemError("epoll_ctl");
  }
  return link;
}

Link::Link(Connection connection, size_t limit, const Allocator& heap,
           int epoll, uint64_t tag)
    : heap_(heap),
      epoll_(epoll),
      tag_(tag),
      peers_pool_(std::move(connection.peers_pool)),
      parser_(limit, heap),
      socket_(std::move(connection.socket)) {}

absl::StatusOr<Storage> Link::NewBlob(size_t bytes) {
  if (pooled_) {
    absl::StatusOr<Storage> blob = pooled_->Allocate(bytes);
    // Asked afterwards, since closing frees what was lent.
    if (blob.ok() && !pool_->is_abandoned) return blob;
  }
  return heap_.Allocate(bytes);
}

void Link::Send(Frame frame) {
  for (const Storage& blob : frame.blobs) {
    const bool is_pooled = pooled_ && blob.allocator() == *pooled_;
    frame.entries.push_back(
        {blob.size(), is_pooled ? static_cast<uint64_t>(
                                      static_cast<std::byte*>(blob.data()) -
                                      pool_->layout().base)
                                : BlobEntry::kFollows});
  }
  std::string text = frame.Encode();
  const MutexLock lock(mutex_);
  if (!socket_.is_open()) return;
  backlog_ += text.size();
  pieces_.push_back({std::move(text)});
  for (size_t i = 0; i < frame.blobs.size(); ++i) {
    if (frame.entries[i].offset != BlobEntry::kFollows) {
      lent_[frame.entries[i].offset] = std::move(frame.blobs[i]);
    } else {
      backlog_ += frame.blobs[i].size();
      pieces_.push_back({.blob = std::move(frame.blobs[i])});
    }
  }
  if (!awaits_room_) WriteSome();
}

size_t Link::backlog() const {
  const MutexLock lock(mutex_);
  return backlog_;
}

void Link::Flush() {
  const MutexLock lock(mutex_);
  if (socket_.is_open()) WriteSome();
}

void Link::WriteSome() {
  while (!pieces_.empty()) {
    const auto& [text, blob] = pieces_.front();
    const std::string_view rest =
        (text.empty() ? std::string_view(static_cast<const char*>(blob.data()),
                                         blob.size())
                      : text)
            .substr(written_);
    const ssize_t sent =
        send(socket_.get(), rest.data(), rest.size(), MSG_NOSIGNAL);
    const bool is_broken = sent < 0 && errno != EAGAIN && errno != EINTR;
    const size_t done = is_broken ? rest.size() : std::max<ssize_t>(sent, 0);
    // Nothing may follow a gap.
    if (is_broken) shutdown(socket_.get(), SHUT_WR);
    backlog_ -= done;
    written_ += done;
    if (done < rest.size()) break;
    pieces_.pop_front();
    written_ = 0;
  }
  if (std::exchange(awaits_room_, !pieces_.empty()) == !pieces_.empty()) return;
  epoll_event event = {awaits_room_ ? EPOLLIN | EPOLLOUT : EPOLLIN,
                       {.u64 = tag_}};
  epoll_ctl(epoll_, EPOLL_CTL_MOD, socket_.get(), &event);
}

absl::Status Link::Receive(absl::Span<char> scratch,
                           absl::FunctionRef<absl::Status(Frame)> take) {
  // Small frames come several to a call, and a large part goes straight to its
  // place.
  const bool is_direct = parser_.room().size() >= scratch.size();
  const absl::Span<char> target = is_direct ? parser_.room() : scratch;
  const ssize_t received = recv(socket_.get(), target.data(), target.size(), 0);
  if (received < 0 && (errno == EAGAIN || errno == EINTR)) {
    return absl::OkStatus();
  }
  if (received <= 0) return absl::UnavailableError("it hung up");
  for (std::string_view rest(target.data(), received); !rest.empty();) {
    const size_t count =
        is_direct ? rest.size()
                  : rest.copy(parser_.room().data(), parser_.room().size());
    rest.remove_prefix(count);
    TANDEM_ASSIGN_OR_RETURN(std::optional<Frame> frame, parser_.Advance(count));
    if (frame) TANDEM_RETURN_IF_ERROR(Admit(*std::move(frame), take));
  }
  return absl::OkStatus();
}

absl::Status Link::Admit(Frame frame,
                         absl::FunctionRef<absl::Status(Frame)> take) {
  if (frame.kind == Kind::kFreeBlob) {
    const MutexLock lock(mutex_);
    lent_.erase(frame.id);
    return absl::OkStatus();
  }
  for (size_t i = 0; i < frame.blobs.size(); ++i) {
    const BlobEntry entry = frame.entries[i];
    if (entry.offset == BlobEntry::kFollows) continue;
    if (peers_pool_ == nullptr || entry.offset > peers_pool_->size() ||
        entry.bytes > peers_pool_->size() - entry.offset) {
      return DataLoss("a blob lies outside its pool");
    }
    auto give_back = [link = weak_from_this(), mapping = peers_pool_, entry] {
      if (const auto self = link.lock()) {
        self->Send({Kind::kFreeBlob, entry.offset});
      }
    };
    frame.blobs[i] = Storage::Wrap(peers_pool_->data() + entry.offset,
                                   entry.bytes, std::move(give_back));
  }
  return take(std::move(frame));
}

void Link::Close() {
  if (pool_ != nullptr) pool_->is_abandoned = true;
  const MutexLock lock(mutex_);
  if (!socket_.is_open()) return;
  // Closing alone would do neither, if a child has inherited the socket.
  epoll_ctl(epoll_, EPOLL_CTL_DEL, socket_.get(), nullptr);
  shutdown(socket_.get(), SHUT_RDWR);
  socket_ = Fd();
  pieces_.clear();
  backlog_ = 0;
  lent_.clear();
}

}  // namespace tandem::c10d::rpc::internal
