// Implements Stream and Device, from core/device.h. Each method either forwards
// to the device's implementation or, for the CPU, does the work at once.

#include "tandem/core/device.h"

#include <atomic>
#include <cstring>

#include "tandem/core/status.h"

namespace tandem {
namespace {

// Starts at 1, since 0 is the id of the CPU's stream.
constinit std::atomic<uint64_t> next_stream_id = 1;

}  // namespace

internal::StreamImpl::StreamImpl() : id_(next_stream_id.fetch_add(1)) {}

Future<> internal::StreamImpl::CopyStrided(void* to, ptrdiff_t to_pitch,
                                           const void* from,
                                           ptrdiff_t from_pitch, size_t bytes,
                                           size_t count) {
  Future<> last;
  for (ptrdiff_t i = 0; std::cmp_less(i, count) && !last.HasFailed(); ++i) {
    last = Copy(static_cast<char*>(to) + i * to_pitch,
                static_cast<const char*>(from) + i * from_pitch, bytes);
  }
  return last;
}

Device Stream::device() const { return Device(device_); }

Future<> Stream::EnqueueFunction(HostFunction function) const {
  if (impl_) return impl_->Enqueue(std::move(function));
  return Future<>(CatchExceptions(std::move(function)));
}

Future<> Stream::Copy(void* to, const void* from, size_t bytes) const {
  if (bytes == 0) return Record();
  if (impl_) return impl_->Copy(to, from, bytes);
  std::memcpy(to, from, bytes);
  return {};
}

Future<> Stream::Fill(void* to, uint8_t value, size_t bytes) const {
  if (bytes == 0) return Record();
  if (impl_) return impl_->Fill(to, value, bytes);
  std::memset(to, value, bytes);
  return {};
}

Event Stream::Record() const { return impl_ ? impl_->Record() : Event(); }

absl::Status Stream::Synchronize() const {
  return impl_ ? impl_->Synchronize() : absl::OkStatus();
}

void internal::OrderStreamAfter(const Stream& stream,
                                const Ref<FutureState>& state) {
  if (stream.is_cpu()) {
    state->Await(Deadline::Never());
  } else if (!state->IsFinal() && !state->FailIfInherited() &&
             !state->OrderOnDevice(stream)) {
    stream.impl()->Wait(state);
  }
}

bool internal::TryWaitOn(const Event& event, const Stream& stream) {
  const auto& state = event.state();
  return !state || state->IsFinal() || state->FailIfInherited() ||
         (!stream.is_cpu() && stream.impl()->TryWait(state));
}

Event internal::OrderStreams(const Stream& producer, const Stream& consumer) {
  Event event = producer.Record();
  if (!TryWaitOn(event, consumer)) event.Wait().IgnoreError();
  return event;
}

std::string Device::name() const { return impl_ ? impl_->name() : "cpu"; }

Stream Device::default_stream() const {
  return impl_ ? Stream(impl_, impl_->default_stream()) : Stream();
}

absl::StatusOr<Stream> Device::NewStream() const {
  if (!impl_) return Stream();
  TANDEM_ASSIGN_OR_RETURN(Ref<internal::StreamImpl> stream, impl_->NewStream());
  return Stream(impl_, std::move(stream));
}

}  // namespace tandem
