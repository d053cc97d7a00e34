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
#include "tandem/core/fork/fork.h"

namespace tandem::c10d::rpc::internal {
namespace {

// A larger body is sent from its own memory. A copy would save a system call,
// but would take longer than one, and might not fit in memory.
constexpr size_t kMaxCopiedBodyBytes = size_t{64} << 10;

// Turns on TCP keepalive, so that an idle link to a host that has vanished
// breaks within a minute: 30 s, and then 6 probes 5 s apart. A local socket
// refuses the TCP options, and does not need them.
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

// The shared memory file in which a link allocates the blobs that it sends.
//
// Once the link has closed, the peer may still be using blobs that it can no
// longer free. So Close abandons the pool: no page is reused or returned to the
// system after that, and the memory is freed along with the file.
class Link::Pool final : public PagedBacking {
 public:
  explicit Pool(std::shared_ptr<allocator::SharedBacking> file)
      : file_(std::move(file)) {}

  Layout layout() const override { return file_->layout(); }
  bool is_copied_by_fork() const override { return false; }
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
    TANDEM_ASSIGN_OR_RETURN(link->pool_allocator_,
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
  if (pool_allocator_) {
    absl::StatusOr<Storage> blob = pool_allocator_->Allocate(bytes);
    // Check after allocating: Close frees the blobs that the peer holds, and
    // this allocation may have reused one of them.
    if (blob.ok() && !pool_->is_abandoned) return blob;
  }
  return heap_.Allocate(bytes);
}

void Link::Send(Frame frame) {
  for (const Storage& blob : frame.blobs) {
    const bool is_pooled =
        pool_allocator_ && blob.allocator() == *pool_allocator_;
    frame.entries.push_back(
        {blob.size(), is_pooled ? static_cast<uint64_t>(
                                      static_cast<std::byte*>(blob.data()) -
                                      pool_->layout().base)
                                : BlobEntry::kInline});
  }
  const bool copies_body = frame.body.size() <= kMaxCopiedBodyBytes;
  std::string text = frame.Encode(copies_body);
  const MutexLock lock(mutex_);
  if (!socket_.is_open()) return;
  send_queue_.push_back({std::move(text)});
  if (!copies_body) send_queue_.push_back({std::move(frame.body)});
  for (size_t i = 0; i < frame.blobs.size(); ++i) {
    if (frame.entries[i].offset != BlobEntry::kInline) {
      blobs_held_by_peer_[frame.entries[i].offset] = std::move(frame.blobs[i]);
    } else {
      send_queue_.push_back({.blob = std::move(frame.blobs[i])});
    }
  }
  if (!awaits_writable_) WriteSome();
}

void Link::Flush() {
  const MutexLock lock(mutex_);
  if (socket_.is_open()) WriteSome();
}

void Link::WriteSome() {
  while (!send_queue_.empty()) {
    const auto& [text, blob] = send_queue_.front();
    const std::string_view rest =
        (text.empty() ? std::string_view(static_cast<const char*>(blob.data()),
                                         blob.size())
                      : text)
            .substr(written_);
    const ssize_t sent =
        send(socket_.get(), rest.data(), rest.size(), MSG_NOSIGNAL);
    const bool is_broken = sent < 0 && errno != EAGAIN && errno != EINTR;
    const size_t done = is_broken ? rest.size() : std::max<ssize_t>(sent, 0);
    // The rest of this chunk is discarded, so no later bytes may reach the
    // peer.
    if (is_broken) shutdown(socket_.get(), SHUT_WR);
    written_ += done;
    if (done < rest.size()) break;
    send_queue_.pop_front();
    written_ = 0;
  }
  // Update the epoll registration only if the queue has become empty or
  // non-empty.
  if (std::exchange(awaits_writable_, !send_queue_.empty()) ==
      !send_queue_.empty()) {
    return;
  }
  epoll_event event = {awaits_writable_ ? EPOLLIN | EPOLLOUT : EPOLLIN,
                       {.u64 = tag_}};
  epoll_ctl(epoll_, EPOLL_CTL_MOD, socket_.get(), &event);
}

absl::Status Link::Receive(absl::Span<char> scratch,
                           absl::FunctionRef<absl::Status(Frame)> on_frame) {
  // Read a large section straight into its destination. Otherwise read into
  // `scratch`, so that one system call can fetch several small frames.
  const bool is_direct = parser_.destination().size() >= scratch.size();
  const absl::Span<char> target = is_direct ? parser_.destination() : scratch;
  const ssize_t received = recv(socket_.get(), target.data(), target.size(), 0);
  if (received < 0 && (errno == EAGAIN || errno == EINTR)) {
    return absl::OkStatus();
  }
  if (received <= 0) return absl::UnavailableError("it hung up");
  for (std::string_view rest(target.data(), received); !rest.empty();) {
    const size_t count = is_direct ? rest.size()
                                   : rest.copy(parser_.destination().data(),
                                               parser_.destination().size());
    rest.remove_prefix(count);
    TANDEM_ASSIGN_OR_RETURN(std::optional<Frame> frame, parser_.Advance(count));
    if (frame) {
      TANDEM_RETURN_IF_ERROR(DeliverFrame(*std::move(frame), on_frame));
    }
  }
  return absl::OkStatus();
}

absl::Status Link::DeliverFrame(
    Frame frame, absl::FunctionRef<absl::Status(Frame)> on_frame) {
  if (frame.kind == Kind::kFreeBlob) {
    const MutexLock lock(mutex_);
    blobs_held_by_peer_.erase(frame.id);
    return absl::OkStatus();
  }
  for (size_t i = 0; i < frame.blobs.size(); ++i) {
    const BlobEntry entry = frame.entries[i];
    if (entry.offset == BlobEntry::kInline) continue;
    if (peers_pool_ == nullptr || entry.offset > peers_pool_->size() ||
        entry.bytes > peers_pool_->size() - entry.offset) {
      return DataLoss("a blob lies outside its pool");
    }
    // Use the pool's large pages, so that there are few ranges to list.
    const size_t begin = RoundDown(entry.offset, allocator::kHostPageSize);
    const size_t end =
        std::min(RoundUp(entry.offset + entry.bytes, allocator::kHostPageSize),
                 peers_pool_->size());
    if (begin < end) peers_pool_->MakePrivateInChild(begin, end - begin);
    // Runs when the blob's last user drops it. It holds the mapping, so that a
    // received tensor can outlive the link.
    auto send_free_blob = [link = weak_from_this(), mapping = peers_pool_,
                           entry, stamp = ForkStamp()] {
      if (stamp.inherited()) return;
      if (const auto self = link.lock()) {
        self->Send({Kind::kFreeBlob, entry.offset});
      }
    };
    frame.blobs[i] = Storage::Wrap(peers_pool_->data() + entry.offset,
                                   entry.bytes, std::move(send_free_blob));
  }
  return on_frame(std::move(frame));
}

void Link::Close() {
  if (pool_ != nullptr) pool_->is_abandoned = true;
  const MutexLock lock(mutex_);
  if (!socket_.is_open()) return;
  // If a child process has inherited the socket, closing it here would neither
  // remove it from epoll nor hang up on the peer.
  epoll_ctl(epoll_, EPOLL_CTL_DEL, socket_.get(), nullptr);
  shutdown(socket_.get(), SHUT_RDWR);
  socket_ = Fd();
  send_queue_.clear();
  blobs_held_by_peer_.clear();
}

}  // namespace tandem::c10d::rpc::internal
