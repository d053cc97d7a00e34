#include "tandem/c10d/rpc/transport/link.h"

#include <sys/epoll.h>
#include <sys/socket.h>

#include <algorithm>
#include <array>
#include <atomic>
#include <cerrno>
#include <cstring>
#include <utility>

#include "tandem/allocator/caching_allocator.h"
#include "tandem/c10d/net/connection/keepalive.h"
#include "tandem/core/fork/fork.h"

namespace tandem::c10d::rpc::internal {
namespace {

// A larger body is sent from its own memory. A copy would save a system call,
// but would take longer than one, and might not fit in memory.
constexpr size_t kMaxCopiedBodyBytes = size_t{64} << 10;

// The space for one descriptor in a message's control data.
struct alignas(cmsghdr) Control {
  std::array<char, CMSG_SPACE(sizeof(int))> bytes = {};
};

// Acts as send, but also passes a copy of the descriptor `fd`.
ssize_t SendWithFd(const Fd& socket, std::string_view bytes, int fd) {
  Control control;
  const cmsghdr rights = {.cmsg_len = CMSG_LEN(sizeof(fd)),
                          .cmsg_level = SOL_SOCKET,
                          .cmsg_type = SCM_RIGHTS};
  std::memcpy(control.bytes.data(), &rights, sizeof(rights));
  std::memcpy(control.bytes.data() + CMSG_LEN(0), &fd, sizeof(fd));
  iovec data = {const_cast<char*>(bytes.data()), bytes.size()};
  const msghdr message = {.msg_iov = &data,
                          .msg_iovlen = 1,
                          .msg_control = &control,
                          .msg_controllen = sizeof(control)};
  return sendmsg(socket.get(), &message, MSG_NOSIGNAL);
}

// Acts as recv, but also stores in `file` a descriptor that came with the
// bytes.
ssize_t ReceiveWithFd(const Fd& socket, absl::Span<char> buffer, Fd& file) {
  Control control;
  iovec data = {buffer.data(), buffer.size()};
  msghdr message = {.msg_iov = &data,
                    .msg_iovlen = 1,
                    .msg_control = &control,
                    .msg_controllen = CMSG_LEN(sizeof(int))};
  const ssize_t received = recvmsg(socket.get(), &message, MSG_CMSG_CLOEXEC);
  const cmsghdr* const rights =
      received > 0 ? CMSG_FIRSTHDR(&message) : nullptr;
  if (rights != nullptr && rights->cmsg_type == SCM_RIGHTS &&
      rights->cmsg_len == CMSG_LEN(sizeof(int))) {
    int fd = -1;
    std::memcpy(&fd, CMSG_DATA(rights), sizeof(fd));
    file = Fd(fd);
  }
  return received;
}

// Returns the error for a link whose peer's host has vanished.
absl::Status HostIsSilent() {
  return DeadlineExceeded("its host has not answered for %d s",
                          net::SilentSeconds());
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

  int fd() const { return file_->fd(); }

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

Link::Link(net::Connector& connector, int peer, const Options& options,
           std::function<void()> on_ready)
    : connector_(connector),
      peer_(peer),
      is_local_(connector.IsLocal(peer)),
      pool_bytes_(options.pool_bytes),
      heap_(options.heap),
      on_ready_(std::move(on_ready)),
      parser_(options.max_frame_bytes, options.heap) {}

absl::Status Link::Attach(Fd socket) {
  const MutexLock lock(mutex_);
  if (state_ == State::kClosed) return absl::OkStatus();
  net::EnableKeepalive(socket);
  socket_ = std::move(socket);
  state_ = State::kConnected;
  TANDEM_RETURN_IF_ERROR(
      connector_.loop().Watch(socket_.get(), EPOLLIN, on_ready_));
  if (is_local_) OfferPool();
  WriteSome();
  return absl::OkStatus();
}

void Link::OfferPool() {
  auto file = allocator::SharedBacking::Create(pool_bytes_);
  if (!file.ok()) return;
  auto pool = std::make_shared<Pool>(*std::move(file));
  absl::StatusOr<Allocator> pool_allocator =
      allocator::CachingAllocator::Create(Device::Cpu(), {.backing = pool});
  if (!pool_allocator.ok()) return;
  pool_ = std::move(pool);
  pool_allocator_ = *std::move(pool_allocator);
  // The offer goes first, so that the reply to a queued request can be pooled.
  send_queue_.push_front(
      {.text = Frame{Kind::kOfferPool}.Encode(true), .carries_pool = true});
}

void Link::MapPeersPool() {
  if (peers_pool_file_.is_open()) {
    absl::StatusOr<Mapping> pool =
        Mapping::OfOwnedFile(std::move(peers_pool_file_));
    if (pool.ok()) peers_pool_ = std::make_shared<Mapping>(*std::move(pool));
  }
  Send({Kind::kAnswerPool, 0, peers_pool_ != nullptr ? 1U : 0U});
}

absl::StatusOr<Storage> Link::NewBlob(size_t bytes) {
  if (!is_pool_mapped_) {
    const MutexLock lock(mutex_);
    if (std::exchange(must_offer_again_, false) && socket_.is_open()) {
      send_queue_.push_back(
          {.text = Frame{Kind::kOfferPool}.Encode(true), .carries_pool = true});
      if (!awaits_writable_) WriteSome();
    }
  } else {
    absl::StatusOr<Storage> blob = pool_allocator_->Allocate(bytes);
    // Check after allocating: Close frees the blobs that the peer holds, and
    // this allocation may have reused one of them.
    if (blob.ok() && !pool_->is_abandoned) return blob;
  }
  return heap_.Allocate(bytes);
}

void Link::Send(Frame frame, bool connects) {
  for (const Storage& blob : frame.blobs) {
    const bool is_pooled =
        is_pool_mapped_ && blob.allocator() == *pool_allocator_;
    frame.entries.push_back(
        {blob.size(), is_pooled ? static_cast<uint64_t>(
                                      static_cast<std::byte*>(blob.data()) -
                                      pool_->layout().base)
                                : BlobEntry::kInline});
  }
  const bool copies_body = frame.body.size() <= kMaxCopiedBodyBytes;
  std::string text = frame.Encode(copies_body);
  const MutexLock lock(mutex_);
  if (state_ == State::kClosed) return;
  if (state_ == State::kUnused && connects) {
    connector_.Connect(peer_, net::Channel::kRpc);
    state_ = State::kConnecting;
  }
  needs_confirmation_ |=
      frame.kind == Kind::kRequest || CountsReferences(frame.kind);
  send_queue_.push_back({std::move(text)});
  if (!copies_body) send_queue_.push_back({std::move(frame.body)});
  for (size_t i = 0; i < frame.blobs.size(); ++i) {
    if (frame.entries[i].offset != BlobEntry::kInline) {
      blobs_held_by_peer_[frame.entries[i].offset] = std::move(frame.blobs[i]);
    } else {
      send_queue_.push_back({.blob = std::move(frame.blobs[i])});
    }
  }
  if (socket_.is_open() && !awaits_writable_) WriteSome();
}

bool Link::TakeNeedsConfirmation() {
  const MutexLock lock(mutex_);
  return std::exchange(needs_confirmation_, false) && state_ != State::kClosed;
}

absl::Status Link::CheckAcknowledged() const {
  return net::IsUnacknowledged(socket_) ? HostIsSilent() : absl::OkStatus();
}

void Link::Flush() {
  // Checking first keeps the I/O thread from waiting for a sender's lock.
  if (!awaits_writable_) return;
  const MutexLock lock(mutex_);
  if (socket_.is_open()) WriteSome();
}

void Link::WriteSome() {
  while (!send_queue_.empty()) {
    const auto& [text, blob, carries_pool] = send_queue_.front();
    const std::string_view rest =
        (text.empty() ? std::string_view(static_cast<const char*>(blob.data()),
                                         blob.size())
                      : text)
            .substr(written_);
    const ssize_t sent =
        carries_pool && written_ == 0 && pool_ != nullptr
            ? SendWithFd(socket_, rest, pool_->fd())
            : send(socket_.get(), rest.data(), rest.size(), MSG_NOSIGNAL);
    if (sent < 0 && errno == ETOOMANYREFS) {
      must_offer_again_ = true;
      send_queue_.pop_front();
      continue;
    }
    const bool is_broken = sent < 0 && errno != EAGAIN && errno != EINTR;
    if (is_broken && send_error_ == 0) send_error_ = errno;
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
  if (awaits_writable_ == !send_queue_.empty()) return;
  awaits_writable_ = !send_queue_.empty();
  // The socket is in epoll already, so this cannot fail.
  connector_.loop()
      .Watch(socket_.get(), awaits_writable_ ? EPOLLIN | EPOLLOUT : EPOLLIN,
             on_ready_)
      .IgnoreError();
}

absl::Status Link::Receive(absl::Span<char> scratch,
                           absl::FunctionRef<absl::Status(Frame)> on_frame) {
  // Read a large section straight into its destination. Otherwise read into
  // `scratch`, so that one system call can fetch several small frames.
  const bool is_direct = parser_.destination().size() >= scratch.size();
  const absl::Span<char> target = is_direct ? parser_.destination() : scratch;
  const ssize_t received =
      is_local_ && peers_pool_ == nullptr
          ? ReceiveWithFd(socket_, target, peers_pool_file_)
          : recv(socket_.get(), target.data(), target.size(), 0);
  const int error = received < 0 ? errno : 0;
  if (error == EAGAIN || error == EINTR) return absl::OkStatus();
  if (received <= 0) {
    const MutexLock lock(mutex_);
    const int cause = error != 0 ? error : send_error_;
    if (cause == ENOMEM || cause == ENOBUFS) {
      return SystemError("socket", cause);
    }
    return is_local_ || net::IsHangUp(cause)
               ? absl::UnavailableError("it hung up")
               : HostIsSilent();
  }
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
  if (frame.kind == Kind::kOfferPool) {
    MapPeersPool();
    return absl::OkStatus();
  }
  if (frame.kind == Kind::kAnswerPool) {
    const MutexLock lock(mutex_);
    if (pool_ == nullptr || is_pool_mapped_) {
      return DataLoss("no pool was offered");
    }
    is_pool_mapped_ = frame.detail != 0;
    if (!is_pool_mapped_) {
      pool_allocator_.reset();
      pool_.reset();
    }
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
  const MutexLock lock(mutex_);
  if (pool_ != nullptr) pool_->is_abandoned = true;
  state_ = State::kClosed;
  if (socket_.is_open()) {
    // If a child process has inherited the socket, closing it here would
    // neither remove it from epoll nor hang up on the peer.
    connector_.loop().Forget(socket_.get());
    shutdown(socket_.get(), SHUT_RDWR);
    socket_ = Fd();
  }
  send_queue_.clear();
  blobs_held_by_peer_.clear();
}

}  // namespace tandem::c10d::rpc::internal
