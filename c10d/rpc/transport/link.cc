#include "tandem/c10d/rpc/transport/link.h"

#include <sys/epoll.h>

#include <algorithm>
#include <atomic>
#include <utility>

#include "tandem/allocator/caching_allocator.h"
#include "tandem/core/async/user_code.h"
#include "tandem/core/fork/fork.h"
#include "tandem/core/os/keepalive.h"

namespace tandem::c10d::rpc::internal {
namespace {

// A larger body is sent from its own memory. A copy would save a system call,
// but would take longer than one, and might not fit in memory.
constexpr size_t kMaxCopiedBodyBytes = size_t{64} << 10;

// How long Poll goes on. It covers a short handler and the way there and back.
constexpr absl::Duration kLinkPollTime = absl::Microseconds(100);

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
      parser_(options.max_frame_bytes, options.heap),
      stream_(is_local_) {}

absl::Status Link::Attach(Fd socket) {
  const MutexLock lock(mutex_);
  if (state_ == State::kClosed) return absl::OkStatus();
  EnableKeepalive(socket);
  stream_.Open(std::move(socket));
  state_ = State::kConnected;
  TANDEM_RETURN_IF_ERROR(
      connector_.loop().Watch(stream_.socket().get(), EPOLLIN, on_ready_));
  if (is_local_) {
    // The offers go first, so that the reply to a queued request can use them.
    if (absl::StatusOr<Fd> ring = stream_.CreateIncomingRing(); ring.ok()) {
      send_queue_.push_front(ControlChunk(Kind::kOfferRing, *std::move(ring)));
    }
    OfferPool();
  }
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
  send_queue_.push_front(ControlChunk(Kind::kOfferPool));
}

void Link::MapPeersPool() {
  if (received_file_.is_open()) {
    absl::StatusOr<Mapping> pool =
        Mapping::OfOwnedFile(std::move(received_file_));
    if (pool.ok()) peers_pool_ = std::make_shared<Mapping>(*std::move(pool));
  }
  Send({Kind::kAnswerPool, 0, peers_pool_ != nullptr ? 1U : 0U});
}

void Link::UsePeersRing() {
  const Fd file = std::move(received_file_);
  const MutexLock lock(mutex_);
  // Only the socket can carry a pool's descriptor, and a pool matters more.
  const bool has_pool_to_offer =
      must_offer_again_ ||
      std::ranges::any_of(send_queue_, [](const Chunk& chunk) {
        return chunk.kind == Kind::kOfferPool;
      });
  if (file.is_open() && !has_pool_to_offer && stream_.MapOutgoingRing(file)) {
    SendControl(Kind::kUseRing);
  }
}

absl::StatusOr<Storage> Link::NewBlob(size_t bytes) {
  if (!is_pool_mapped_) {
    const MutexLock lock(mutex_);
    if (std::exchange(must_offer_again_, false) &&
        state_ == State::kConnected) {
      SendControl(Kind::kOfferPool);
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
  if (state_ == State::kConnected && !has_backlog_) WriteSome();
}

bool Link::TakeNeedsConfirmation() {
  const MutexLock lock(mutex_);
  return std::exchange(needs_confirmation_, false) && state_ != State::kClosed;
}

void Link::Flush() {
  // Checking first keeps the I/O thread from waiting for a sender that is in a
  // system call. It would be wrong for a ring, whose wake-up may come before
  // the sender has noted its backlog.
  if (!is_local_ && !has_backlog_) return;
  const MutexLock lock(mutex_);
  if (state_ == State::kConnected && has_backlog_) WriteSome();
}

void Link::WriteSome() {
  while (!send_queue_.empty()) {
    const Chunk& chunk = send_queue_.front();
    const std::string_view rest = chunk.bytes().substr(written_);
    const int fd = written_ > 0 ? -1 : DescriptorOf(chunk);
    const std::optional<size_t> sent =
        fd == -1 ? stream_.Write(rest) : stream_.WriteWithFd(rest, fd);
    if (sent && *sent < rest.size()) {
      written_ += *sent;
      break;
    }
    must_offer_again_ |= !sent && chunk.kind == Kind::kOfferPool;
    if (chunk.kind == Kind::kUseRing) stream_.StartWritingToRing();
    send_queue_.pop_front();
    written_ = 0;
  }
  has_backlog_ = !send_queue_.empty();
  const bool awaits_writable = has_backlog_ && !stream_.writes_to_ring();
  if (std::exchange(awaits_writable_, awaits_writable) == awaits_writable) {
    return;
  }
  // The socket is in epoll already, so this cannot fail.
  connector_.loop()
      .Watch(stream_.socket().get(),
             awaits_writable ? EPOLLIN | EPOLLOUT : EPOLLIN, on_ready_)
      .IgnoreError();
}

int Link::DescriptorOf(const Chunk& chunk) const {
  return chunk.kind == Kind::kOfferPool && pool_ != nullptr ? pool_->fd()
                                                            : chunk.file.get();
}

void Link::SendControl(Kind kind) {
  send_queue_.push_back(ControlChunk(kind));
  if (!has_backlog_) WriteSome();
}

Link::Chunk Link::ControlChunk(Kind kind, Fd file) {
  return {
      .text = Frame{kind}.Encode(true), .kind = kind, .file = std::move(file)};
}

absl::Status Link::Receive(absl::Span<char> scratch, FrameHandler on_frame) {
  // Read a large section straight into its destination. Otherwise read into
  // `scratch`, so that one system call can fetch several small frames.
  const bool is_direct =
      !stream_.reads_ring() && parser_.destination().size() >= scratch.size();
  const absl::Span<char> target = is_direct ? parser_.destination() : scratch;
  const absl::StatusOr<size_t> received =
      stream_.ReadSocket(target, received_file_);
  for (std::string_view rest(target.data(), received.value_or(0));
       !rest.empty() && !stream_.reads_ring();) {
    const size_t count = is_direct ? rest.size()
                                   : rest.copy(parser_.destination().data(),
                                               parser_.destination().size());
    rest.remove_prefix(count);
    TANDEM_RETURN_IF_ERROR(Parse(count, on_frame));
  }
  // A peer that has hung up may have left frames in the ring.
  if (stream_.reads_ring()) {
    stream_.RequestWakeUp();
    TANDEM_RETURN_IF_ERROR(ReceiveFromRing(on_frame));
  }
  return received.status();
}

absl::Status Link::ReceiveFromRing(FrameHandler on_frame) {
  // Stop after a ringful, so that a busy peer cannot starve the other links.
  for (size_t total = 0; total < LinkStream::kRingBytes;) {
    const size_t count = stream_.ReadRing(parser_.destination());
    if (count == 0) break;
    total += count;
    TANDEM_RETURN_IF_ERROR(Parse(count, on_frame));
  }
  if (stream_.TakeWriterIsAsleep()) {
    const MutexLock lock(mutex_);
    stream_.writes_to_ring() ? stream_.WakePeer()
                             : SendControl(Kind::kRingHasRoom);
  }
  return absl::OkStatus();
}

absl::Status Link::Parse(size_t count, FrameHandler on_frame) {
  TANDEM_ASSIGN_OR_RETURN(std::optional<Frame> frame, parser_.Advance(count));
  return frame ? DeliverFrame(*std::move(frame), on_frame) : absl::OkStatus();
}

void Link::Poll(absl::FunctionRef<bool()> is_over,
                absl::FunctionRef<void()> serve) {
  if (!stream_.BeginPolling()) return;
  // Even if memory runs out, the wake-ups must resume.
  CatchExceptions([&] {
    if (!busy_poller_) busy_poller_.emplace(kLinkPollTime);
    busy_poller_->StartPolling();
    do {
      if (stream_.HasBytesInRing()) serve();
    } while (!is_over() && busy_poller_->YieldAndKeepPolling());
    return absl::OkStatus();
  }).IgnoreError();
  stream_.EndPolling(/*resumes_soon=*/is_over());
  if (stream_.HasBytesInRing()) tandem::internal::RunIgnoringExceptions(serve);
}

absl::Status Link::DeliverFrame(Frame frame, FrameHandler on_frame) {
  if (frame.kind == Kind::kOfferRing) {
    UsePeersRing();
    return absl::OkStatus();
  }
  if (frame.kind == Kind::kUseRing) return stream_.StartReadingRing();
  if (frame.kind == Kind::kRingHasRoom) return absl::OkStatus();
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
  if (stream_.socket().is_open()) {
    // If a child process has inherited the socket, closing it here would not
    // remove it from epoll.
    connector_.loop().Forget(stream_.socket().get());
    stream_.Close();
  }
  send_queue_.clear();
  blobs_held_by_peer_.clear();
}

}  // namespace tandem::c10d::rpc::internal
