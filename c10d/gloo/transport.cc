#include "tandem/c10d/gloo/transport.h"

#include <algorithm>
#include <chrono>
#include <stdexcept>
#include <utility>
#include <vector>

#include "gloo/rendezvous/context.h"
#include "gloo/rendezvous/store.h"
#include "gloo/transport/tcp/device.h"
#include "gloo/transport/unbound_buffer.h"
#include "tandem/core/status.h"

namespace tandem::c10d::gloo {
namespace {

// The group keeps the deadlines. Gloo takes both zero and the maximum as "now".
constexpr std::chrono::milliseconds kForever =
    std::chrono::hours(24 * 365 * 10);

// NOLINTBEGIN(readability-identifier-naming): Gloo chose the names.
class StoreAdapter final : public ::gloo::rendezvous::Store {
 public:
  StoreAdapter(const BackendContext& context, Monitor& monitor)
      : store_(context.store()),
        deadline_(context.deadline()),
        monitor_(monitor) {}

  const absl::Status& error() const { return error_; }

  // Gloo may keep this object, but has no more use for the store.
  void Tidy() {
    for (const std::string& key : own_keys_) store_->Delete(key).IgnoreError();
    store_.reset();
  }

  void set(const std::string& key, const std::vector<char>& data) override {
    own_keys_.push_back(key);
    ThrowIfError(store_->Set(key, {data.data(), data.size()}));
  }

  std::vector<char> get(const std::string& key) override {
    constexpr absl::Duration kSlice = absl::Milliseconds(200);
    while (true) {
      const auto value =
          store_->Get(key, std::min(kSlice, deadline_.Remaining()));
      if (value.ok()) return {value->begin(), value->end()};
      ThrowIfError(monitor_.Poll());
      if (!absl::IsDeadlineExceeded(value.status()) || deadline_.Expired()) {
        ThrowIfError(value.status());
      }
    }
  }

  void wait(const std::vector<std::string>& keys) override {
    for (const std::string& key : keys) get(key);
  }
  void wait(const std::vector<std::string>& keys,
            const std::chrono::milliseconds& /*timeout*/) override {
    wait(keys);
  }

 private:
  // Gloo knows no other way out.
  void ThrowIfError(const absl::Status& status) {
    error_.Update(status);
    if (!status.ok()) throw std::runtime_error(status.ToString());
  }

  std::shared_ptr<c10d::Store> store_;
  const Deadline deadline_;
  Monitor& monitor_;
  std::vector<std::string> own_keys_;
  absl::Status error_;
};
// NOLINTEND(readability-identifier-naming)

}  // namespace

absl::StatusOr<std::unique_ptr<Transport>> Transport::Connect(
    BackendContext& context, const std::string& address, Monitor& monitor) {
  const auto store = std::make_shared<StoreAdapter>(context, monitor);
  const auto mesh = std::make_shared<::gloo::rendezvous::Context>(
      context.rank(), context.size());
  absl::Status status = CatchExceptions([&] {
    // Its thread inherits this one's mask of signals.
    auto device = ::gloo::transport::tcp::CreateDevice(address.c_str());
    // This bounds only the wait for a peer that has published its addresses,
    // and so is about to connect.
    mesh->setTimeout(absl::ToChronoMilliseconds(
        std::clamp(context.deadline().Remaining(), absl::Milliseconds(1),
                   absl::Minutes(1))));
#ifdef GLOO_SHARED_STORE
    mesh->connectFullMesh(store, device);
#else
    mesh->connectFullMesh(*store, device);
#endif
    return absl::OkStatus();
  });
  if (!store->error().ok()) {
    status = store->error();
  } else if (!status.ok()) {
    const absl::Status peers = monitor.Poll();
    status = peers.ok() ? Unavailable("Gloo cannot connect from %s: %s",
                                      address, status.message())
                        : peers;
  }
  if (!status.ok()) monitor.ReportFailure(status);
  // A rank's keys are read by peers that it does not wait for.
  if (status.ok()) status = context.Exchange("").status();
  store->Tidy();
  TANDEM_RETURN_IF_ERROR(status);
  return std::unique_ptr<Transport>(new Transport(mesh));
}

Transport::Transport(std::shared_ptr<::gloo::rendezvous::Context> context)
    : context_(std::move(context)), errors_(context_->size) {}

Transport::~Transport() { context_->closeConnections(); }

Transport::Ticket Transport::Post(int peer, Slot slot, Bytes bytes,
                                  bool sends) {
  std::list<Posting> one;
  one.push_back(
      {context_->createUnboundBuffer(bytes.data(), bytes.size()), peer, sends});
  Posting& posting = one.front();
  posting.error = CatchExceptions([&] {
    // Gloo's own collectives have the kinds 1 to 8, in the top byte.
    const uint64_t number = uint64_t{0x54} << 56 | static_cast<uint8_t>(slot);
    sends ? posting.buffer->send(peer, number)
          : posting.buffer->recv(peer, number);
    return absl::OkStatus();
  });
  const MutexLock lock(mutex_);
  if (interrupted_) posting.error = absl::CancelledError("interrupted");
  postings_.splice(postings_.begin(), one);
  return postings_.begin();
}

bool Transport::Await(Ticket ticket) {
  absl::Status status = ticket->error;
  if (status.ok()) {
    status = CatchExceptions([&] {
      const bool ended = ticket->sends ? ticket->buffer->waitSend(kForever)
                                       : ticket->buffer->waitRecv(kForever);
      return ended ? absl::OkStatus() : absl::CancelledError("interrupted");
    });
  }
  std::list<Posting> finished;  // Destroying it may wait for Gloo's thread.
  const MutexLock lock(mutex_);
  errors_[ticket->peer].Update(status);
  if (status.ok()) finished.splice(finished.end(), postings_, ticket);
  return status.ok();
}

void Transport::Interrupt() {
  const MutexLock lock(mutex_);
  interrupted_ = true;
  // This also ends a wait that has not begun yet.
  for (const Posting& posting : postings_) {
    posting.sends ? posting.buffer->abortWaitSend()
                  : posting.buffer->abortWaitRecv();
  }
}

absl::Status Transport::ErrorOf(int peer) const {
  const MutexLock lock(mutex_);
  return errors_[peer];
}

}  // namespace tandem::c10d::gloo
