#include "tandem/c10d/gloo/transport/mesh.h"

#include <sched.h>

#include <algorithm>
#include <chrono>
#include <cstring>
#include <map>
#include <stdexcept>
#include <utility>
#include <vector>

#include "gloo/rendezvous/context.h"
#include "gloo/rendezvous/store.h"
#include "gloo/transport/tcp/device.h"
#include "gloo/transport/unbound_buffer.h"
#include "tandem/core/future.h"
#include "tandem/core/status.h"
#include "tandem/core/threading/thread.h"

namespace tandem::c10d::gloo {
namespace {

// The group keeps the deadlines. Gloo takes both zero and the maximum as "now".
constexpr std::chrono::milliseconds kForever =
    std::chrono::hours(24 * 365 * 10);

// Every rank sets the same number of keys, and reads those of all the others.
// So each `set` is an exchange, and the reads need no request of their own.
//
// NOLINTBEGIN(readability-identifier-naming): Gloo chose the names.
class StoreAdapter final : public ::gloo::rendezvous::Store {
 public:
  explicit StoreAdapter(BackendContext& context)
      : context_(context), store_(context.store()) {}

  // After this Gloo cannot reach the context. Returns the store's error, if
  // any.
  absl::Status Disown() {
    const MutexLock lock(mutex_);
    return std::exchange(error_, absl::CancelledError("abandoned"));
  }

  // Gloo may keep this object, but has no more use for the store.
  void Tidy() {
    for (const std::string& key : own_keys_) store_->Delete(key).IgnoreError();
    store_.reset();
    values_.clear();
  }

  void set(const std::string& key, const std::vector<char>& data) override {
    const MutexLock lock(mutex_);
    own_keys_.push_back(key);
    if (error_.ok()) error_ = Share(key, {data.data(), data.size()});
    // Gloo knows no other way out.
    if (!error_.ok()) throw std::runtime_error(error_.ToString());
  }

  std::vector<char> get(const std::string& key) override {
    const std::string& value = values_.at(key);
    return {value.begin(), value.end()};
  }

  void wait(const std::vector<std::string>& /*keys*/) override {}
  void wait(const std::vector<std::string>& /*keys*/,
            const std::chrono::milliseconds& /*timeout*/) override {}

 private:
  // A value has an address for each peer, so together they can outgrow a reply.
  absl::Status Share(const std::string& key, std::string_view value) {
    constexpr size_t kBytesInAReply = size_t{32} << 20;
    TANDEM_RETURN_IF_ERROR(store_->Set(key, value));
    TANDEM_ASSIGN_OR_RETURN(const std::vector<std::string> keys,
                            context_.Exchange(key));
    const size_t batch = kBytesInAReply / (value.size() + 256);
    for (size_t first = 0; first < keys.size(); first += batch) {
      TANDEM_ASSIGN_OR_RETURN(
          std::vector<std::string> values,
          store_->MultiGet(absl::MakeSpan(keys).subspan(first, batch),
                           context_.deadline().Remaining()));
      for (size_t i = 0; i < values.size(); ++i) {
        values_[keys[first + i]] = std::move(values[i]);
      }
    }
    return absl::OkStatus();
  }

  BackendContext& context_;
  std::shared_ptr<c10d::Store> store_;
  std::map<std::string, std::string> values_;
  std::vector<std::string> own_keys_;
  Mutex mutex_;  // Held while the context is used.
  absl::Status error_ ABSL_GUARDED_BY(mutex_);
};
// NOLINTEND(readability-identifier-naming)

// Gloo's thread and those that use it wake each other while they hold a pair's
// lock. One that preempted its waker would only wait for that lock, and Gloo's
// would spin on it for a whole time slice.
void NeverPreempt() {
  thread_local bool is_done = false;
  if (std::exchange(is_done, true)) return;
  const sched_param no_priority = {};
  sched_setscheduler(0, SCHED_BATCH, &no_priority);
}

absl::Status ConnectMesh(::gloo::rendezvous::Context& mesh,
                         const std::shared_ptr<StoreAdapter>& store,
                         const std::string& address) {
  NeverPreempt();  // Gloo's thread inherits this, and the mask of signals.
  auto device = ::gloo::transport::tcp::CreateDevice(address.c_str());
  // This bounds only the wait for a peer that has published its addresses, and
  // so is about to connect. Gloo allows one side five times as long.
  mesh.setTimeout(std::chrono::seconds(15));
#ifdef GLOO_SHARED_STORE
  mesh.connectFullMesh(store, device);
#else
  mesh.connectFullMesh(*store, device);
#endif
  return absl::OkStatus();
}

// Returns the error for `thrown`, which came out of ConnectMesh. Gloo's
// exceptions have an errno only as text.
absl::Status ConnectError(const absl::Status& thrown,
                          const std::string& address) {
  const std::string what = "Gloo cannot connect from " + address;
  if (absl::IsResourceExhausted(thrown)) return Annotate(thrown, what);
  for (const int error_number : {ENFILE, EMFILE, ENOMEM}) {
    if (MessageOf(thrown).find(std::strerror(error_number)) !=
        std::string_view::npos) {
      return SystemError(what, error_number);
    }
  }
  return Unavailable("%s: %s", what, thrown.message());
}

}  // namespace

absl::StatusOr<std::unique_ptr<Mesh>> Mesh::Connect(
    BackendContext& context, const std::string& address,
    net::FailureDetector& detector) {
  // One thread connects, and Gloo starts one of its own.
  TANDEM_RETURN_IF_ERROR(CheckMemoryForThreads(2, "Gloo"));
  const auto store = std::make_shared<StoreAdapter>(context);
  const auto mesh = std::make_shared<::gloo::rendezvous::Context>(
      context.rank(), context.size());
  // Nothing ends Gloo's wait for a peer that has died, so it gets a thread that
  // can be left behind.
  Promise<> promise;
  const Future<> connected = promise.future();
  TANDEM_ASSIGN_OR_RETURN(
      std::thread thread,
      StartThread(
          "tandem-connect",
          [=, promise = std::move(promise)]() mutable {
            promise.SetWith([&] { return ConnectMesh(*mesh, store, address); });
          }));
  while (!connected.WaitFor(absl::Milliseconds(20)) &&
         detector.failure().ok() && !context.deadline().Expired()) {
  }
  absl::Status status = store->Disown();
  const bool has_ended = connected.IsReady();
  has_ended ? thread.join() : thread.detach();
  if (!has_ended || connected.HasFailed()) {
    status.Update(detector.failure());
    status.Update(has_ended ? ConnectError(connected.Wait(), address)
                            : DeadlineExceeded("Gloo did not connect in time"));
  }
  // A rank's keys are read by peers that it does not wait for.
  if (status.ok()) status = context.Exchange("").status();
  TANDEM_RETURN_IF_ERROR(status);
  store->Tidy();
  return std::unique_ptr<Mesh>(new Mesh(mesh));
}

Mesh::Mesh(std::shared_ptr<::gloo::rendezvous::Context> context)
    : context_(std::move(context)), errors_(context_->size) {}

Mesh::~Mesh() { context_->closeConnections(); }

Mesh::Ticket Mesh::Post(int peer, Slot slot, Bytes bytes, bool sends) {
  std::list<Posting> one;
  Posting& posting = one.emplace_back();
  posting.buffer = context_->createUnboundBuffer(bytes.data(), bytes.size());
  posting.peer = peer;
  posting.sends = sends;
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

bool Mesh::Await(Ticket ticket) {
  NeverPreempt();
  ticket->awaited.store(true);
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

void Mesh::Interrupt() {
  const MutexLock lock(mutex_);
  interrupted_ = true;
  for (const Posting& posting : postings_) posting.EndWait();
}

void Mesh::Abandon(absl::FunctionRef<bool(int)> has_left) {
  // A wait that can succeed does so at once, but its thread needs time to run.
  constexpr absl::Duration kGrace = absl::Milliseconds(700);
  const MutexLock lock(mutex_);
  for (Posting& posting : postings_) {
    if (!posting.awaited.load() || !has_left(posting.peer)) continue;
    posting.grace = std::min(posting.grace, Deadline::After(kGrace));
    if (posting.grace.Expired()) posting.EndWait();
  }
}

// This also ends a wait that has not begun yet.
void Mesh::Posting::EndWait() const {
  sends ? buffer->abortWaitSend() : buffer->abortWaitRecv();
}

absl::Status Mesh::ErrorOf(int peer) const {
  const MutexLock lock(mutex_);
  return errors_[peer];
}

}  // namespace tandem::c10d::gloo
