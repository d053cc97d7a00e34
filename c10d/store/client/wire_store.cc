// Implements c10d/store/wire_store.h: encodes each Store call as requests of
// the TCPStore protocol, and decodes the replies.

#include "tandem/c10d/store/wire_store.h"

#include <algorithm>
#include <functional>
#include <optional>
#include <utility>

#include "absl/strings/escaping.h"
#include "tandem/c10d/store/client/barrier_fallback.h"
#include "tandem/c10d/store/client/connection_pool.h"
#include "tandem/c10d/store/client/grace_period.h"
#include "tandem/c10d/store/wire/protocol.h"
#include "tandem/core/status.h"

namespace tandem::c10d {
namespace {

using protocol::Opcode;

// PyTorch's client puts this before every key. Tandem's does too, so that the
// two see the same keys.
constexpr std::string_view kKeyPrefix = "/";

// Requests that are sent together and take no more than this arrive together,
// so the server handles no other client's request between them.
constexpr size_t kMaxBytesInOnePacket = 1024;

// Returns `key` quoted, escaped and shortened for an error message.
std::string Quote(std::string_view key) {
  constexpr size_t kMaxShownBytes = 100;
  return absl::StrFormat(
      "\"%s\"%s", absl::CHexEscape(std::string(key.substr(0, kMaxShownBytes))),
      key.size() > kMaxShownBytes ? "..." : "");
}

// Returns an error such as "not set within 5s", where `state` is "not set".
absl::Status TimedOut(const char* state, absl::Duration timeout) {
  return DeadlineExceeded("%s within %s", state, absl::FormatDuration(timeout));
}

// The result of reading a value after a wait for it. It holds nullopt if
// another client removed the value between the wait and the read.
template <typename T>
using Attempt = absl::StatusOr<std::optional<T>>;

}  // namespace

// One call of a Store method. Op, Integer, Key, Keys and Value append fields to
// the request. Then one of SendAndRead, SendAndConfirm, SendAndAwait and
// WaitAndRead sends it on a pooled connection.
//
// The server's only answer to an exceeded limit is to hang up, so the limits
// are checked here, while the request is built. The first such error is
// returned instead of sending. Every error names the method, its keys and the
// store.
//
// No request may have an empty list of keys, because one can crash PyTorch's
// server. A method that is given no keys uses SendNothing or SendPing instead.
class WireStore::Call {
 public:
  // `name` is the name of the Store method, for error messages.
  Call(const WireStore& store, const char* name) : store_(store), name_(name) {}

  Call& Op(Opcode opcode) {
    if (protocol::IsOptional(opcode)) has_optional_opcode_ = true;
    return Integer(opcode);
  }

  template <typename T>
  Call& Integer(T value) {
    protocol::Put(request_, value);
    return *this;
  }

  Call& Key(std::string_view key) {
    if (!first_key_) first_key_ = key;
    if (CheckLimit(key.size(), protocol::kMaxKeyBytes - kKeyPrefix.size(),
                   "bytes of key")) {
      Integer<uint64_t>(kKeyPrefix.size() + key.size());
      request_.append(kKeyPrefix).append(key);
    }
    return *this;
  }

  // Appends the number of keys, which must not be 0, and then the keys. Unless
  // `values` is empty, each key is followed by its value.
  Call& Keys(absl::Span<const std::string> keys,
             absl::Span<const std::string> values = {}) {
    if (!CheckLimit(keys.size(), protocol::kMaxKeysPerRequest, "keys")) {
      return *this;
    }
    Integer<uint64_t>(keys.size());
    for (size_t i = 0; i < keys.size(); ++i) {
      Key(keys[i]);
      if (!values.empty()) Value(values[i]);
    }
    other_keys_ = keys.size() - 1;
    CheckLimit(request_.size(), protocol::kMaxMessageBytes, "bytes of request");
    return *this;
  }

  Call& Value(std::string_view value) {
    if (CheckLimit(value.size(), protocol::kMaxValueBytes, "bytes of value")) {
      protocol::PutBytes(request_, value);
    }
    return *this;
  }

  // Puts a whole earlier request before the one built so far.
  void Prepend(std::string_view request) { request_.insert(0, request); }

  // Returns the request built so far, and starts a new one.
  std::string TakeRequest() { return std::exchange(request_, {}); }

  // Calls `exchange` with a connection from the pool, and returns its result, a
  // StatusOr<T>. The connection is discarded if that is an error.
  // If the server has a journal, `exchange` may be called again after that.
  template <typename T, typename F>
  absl::StatusOr<T> Run(Deadline deadline, F exchange) {
    if (!error_.ok()) return AnnotateError(error_);
    absl::StatusOr<T> result;
    const absl::Status status = store_.pool_->WithConnection(
        deadline, [&](StoreConnection& connection) {
          result = exchange(connection);
          return result.status();
        });
    if (status.ok()) return result;
    if (has_optional_opcode_ && MayBeRefusal(status)) {
      return AnnotateError(Unavailable(
          "%s (a PyTorch server also hangs up if it lacks this operation)",
          status.message()));
    }
    return AnnotateError(status);
  }

  // Returns whether `status` may stand for a hang-up by which the server
  // refused the request. With a journal, a call is retried after such a
  // hang-up.
  bool MayBeRefusal(const absl::Status& status) const {
    return absl::IsUnavailable(status) && !store_.pool_->server_has_journal();
  }

  // Ends a call that has nothing to ask the server. It fails only if the client
  // is closed.
  absl::Status SendNothing() const {
    return AnnotateError(store_.pool_->CheckOpen());
  }

  // Blocks until the server answers a PING. As for a wait, the server has until
  // the grace period after `timeout` to do so.
  absl::Status SendPing(absl::Duration timeout) {
    return SendAndConfirm(std::max(timeout, absl::ZeroDuration()) +
                          GracePeriod());
  }

  // Sends the request, and reads its reply with `read`.
  template <typename T, typename F>
  absl::StatusOr<T> SendAndRead(F read) {
    return Run<T>(Deadline::After(store_.timeout_),
                  [&](StoreConnection& connection) -> absl::StatusOr<T> {
                    TANDEM_RETURN_IF_ERROR(connection.SendRequest(request_));
                    return std::invoke(read, connection);
                  });
  }

  // Sends a request that has no reply, and blocks until the server has handled
  // it.
  absl::Status SendAndConfirm() { return SendAndConfirm(store_.timeout_); }
  absl::Status SendAndConfirm(absl::Duration timeout) {
    return Run<bool>(Deadline::After(timeout),
                     [&](StoreConnection& connection) -> absl::StatusOr<bool> {
                       // Keep the request only if it may be sent again.
                       TANDEM_RETURN_IF_ERROR(connection.SendAndConfirm(
                           connection.session() ? request_ : TakeRequest()));
                       return true;
                     })
        .status();
  }

  // Sends a WAIT or BARRIER request, and blocks until the server ends the wait.
  // `unfinished` describes the state in the error for a timeout.
  absl::Status SendAndAwait(absl::Duration timeout, const char* unfinished) {
    const auto wait = [&](StoreConnection& connection) {
      return connection.Wait(request_);
    };
    TANDEM_ASSIGN_OR_RETURN(const bool ended,
                            Run<bool>(Deadline::After(timeout), wait));
    return ended ? absl::OkStatus()
                 : AnnotateError(TimedOut(unfinished, timeout));
  }

  // Sends the WAIT request `wait`. When that ends, sends this call's request
  // and reads the reply with `read`, which returns an Attempt<T>. Starts again
  // if the value has gone meanwhile, until `timeout` passes.
  //
  // If `reads_first` and the server allows it, the request is also sent ahead
  // of the first WAIT. A value that is already set then takes one round trip.
  template <typename T, typename F>
  absl::StatusOr<T> WaitAndRead(const std::string& wait, absl::Duration timeout,
                                bool reads_first, F read) {
    const Deadline deadline = Deadline::After(timeout);
    const auto exchange = [&](StoreConnection& connection) -> Attempt<T> {
      connection.set_deadline(WithGracePeriod(deadline));
      TANDEM_ASSIGN_OR_RETURN(
          bool is_wait_sent,
          reads_first ? connection.ReadsMissingKeys() : false);
      if (is_wait_sent) {
        TANDEM_RETURN_IF_ERROR(connection.Send(request_ + wait));
        TANDEM_ASSIGN_OR_RETURN(std::optional<T> value, read(connection));
        if (value) {
          // Take the WAIT's reply, or cancel it if the key has just been
          // deleted.
          connection.set_deadline(Deadline::After(absl::ZeroDuration()));
          TANDEM_RETURN_IF_ERROR(connection.AwaitEndOfWait().status());
          return value;
        }
      }
      do {
        connection.set_deadline(deadline);
        // A pop whose reply was lost may have emptied the queue, so it is sent
        // again without a wait.
        if (!connection.has_unanswered_write()) {
          TANDEM_ASSIGN_OR_RETURN(const bool ready,
                                  std::exchange(is_wait_sent, false)
                                      ? connection.AwaitEndOfWait()
                                      : connection.Wait(wait));
          if (!ready) break;
        }
        TANDEM_RETURN_IF_ERROR(connection.SendRequest(request_));
        Attempt<T> attempt = read(connection);
        if (!attempt.ok() || attempt->has_value()) return attempt;
        connection.MarkWriteAnswered();
      } while (!deadline.Expired());
      return std::nullopt;
    };
    TANDEM_ASSIGN_OR_RETURN(std::optional<T> value,
                            Run<std::optional<T>>(deadline, exchange));
    if (!value) return AnnotateError(TimedOut("not set", timeout));
    return *std::move(value);
  }

  // Returns `cause` with the method, its keys and the store's location added.
  absl::Status AnnotateError(const absl::Status& cause) const {
    std::string keys = first_key_ ? Quote(*first_key_) : "";
    if (other_keys_ > 0) {
      absl::StrAppendFormat(&keys, " and %d more", other_keys_);
    }
    return Annotate(cause, absl::StrFormat("%s(%s) on the store %s", name_,
                                           keys, store_.location_));
  }

 private:
  // Records an error if `count` exceeds `limit`; `what` names their unit.
  // Returns whether the call is still free of errors.
  bool CheckLimit(size_t count, size_t limit, const char* what) {
    if (count > limit) {
      error_.Update(
          InvalidArgument("%d %s exceed the limit of %d", count, what, limit));
    }
    return error_.ok();
  }

  const WireStore& store_;
  const char* name_;
  // For error messages: the call's first key, and how many more it has.
  std::optional<std::string_view> first_key_;
  size_t other_keys_ = 0;
  std::string request_;
  // Whether the request has an opcode that some servers lack.
  bool has_optional_opcode_ = false;
  // The first limit that the request exceeded, if any.
  absl::Status error_;
};

WireStore::WireStore(std::string location, absl::Duration timeout,
                     std::unique_ptr<ConnectionPool> pool)
    : location_(std::move(location)),
      timeout_(timeout),
      pool_(std::move(pool)) {}

WireStore::~WireStore() = default;

absl::Status WireStore::Set(std::string_view key, std::string_view value) {
  return Call(*this, "Set")
      .Op(Opcode::kSet)
      .Key(key)
      .Value(value)
      .SendAndConfirm();
}

absl::StatusOr<std::string> WireStore::Get(std::string_view key,
                                           absl::Duration timeout) {
  TANDEM_ASSIGN_OR_RETURN(std::vector<std::string> values,
                          GetValues("Get", {std::string(key)}, timeout));
  return std::move(values[0]);
}

absl::StatusOr<std::vector<std::string>> WireStore::MultiGet(
    absl::Span<const std::string> keys, absl::Duration timeout) {
  return GetValues("MultiGet", keys, timeout);
}

absl::StatusOr<std::vector<std::string>> WireStore::GetValues(
    const char* name, absl::Span<const std::string> keys,
    absl::Duration timeout) {
  using Values = std::vector<std::string>;
  Call call(*this, name);
  if (keys.empty()) {
    TANDEM_RETURN_IF_ERROR(call.SendNothing());
    return Values();
  }
  const std::string wait = call.Op(Opcode::kWait).Keys(keys).TakeRequest();
  // MULTI_GET returns an empty value for a key that was deleted after the wait.
  // A CHECK tells that apart from a value that is really empty. It goes first,
  // since a server that is sending a long reply may read nothing meanwhile.
  const std::string check = call.Op(Opcode::kCheck).Keys(keys).TakeRequest();
  call.Op(Opcode::kMultiGet).Keys(keys).Prepend(check);
  const bool arrives_whole = check.size() <= kMaxBytesInOnePacket / 2;
  // With several keys, reading first could fetch the values of some twice.
  return call.WaitAndRead<Values>(
      wait, timeout, /*reads_first=*/keys.size() == 1 && arrives_whole,
      [&](StoreConnection& connection) -> Attempt<Values> {
        TANDEM_ASSIGN_OR_RETURN(uint8_t presence, connection.Read<uint8_t>());
        Values values(keys.size());
        for (std::string& value : values) {
          TANDEM_ASSIGN_OR_RETURN(value, connection.ReadBytes());
        }
        if (std::ranges::none_of(values, &std::string::empty)) return values;
        // Another client may have deleted a key between two long requests.
        if (presence == protocol::kAllPresent && !arrives_whole) {
          TANDEM_RETURN_IF_ERROR(connection.Send(check));
          TANDEM_ASSIGN_OR_RETURN(presence, connection.Read<uint8_t>());
        }
        if (presence != protocol::kAllPresent) return std::nullopt;
        return values;
      });
}

absl::Status WireStore::MultiSet(absl::Span<const std::string> keys,
                                 absl::Span<const std::string> values) {
  Call call(*this, "MultiSet");
  if (keys.size() != values.size()) {
    return call.AnnotateError(
        InvalidArgument("%d keys have %d values", keys.size(), values.size()));
  }
  if (keys.empty()) return call.SendNothing();
  return call.Op(Opcode::kMultiSet).Keys(keys, values).SendAndConfirm();
}

absl::StatusOr<int64_t> WireStore::Add(std::string_view key, int64_t amount) {
  Call call(*this, "Add");
  absl::StatusOr<int64_t> total =
      call.Op(Opcode::kAdd)
          .Key(key)
          .Integer(amount)
          .SendAndRead<int64_t>(&StoreConnection::Read<int64_t>);
  if (!call.MayBeRefusal(total.status())) return total;
  return Unavailable("%s (a store also hangs up if the value is not a number)",
                     total.status().message());
}

absl::Status WireStore::Append(std::string_view key, std::string_view value) {
  return Call(*this, "Append")
      .Op(Opcode::kAppend)
      .Key(key)
      .Value(value)
      .SendAndConfirm();
}

absl::StatusOr<std::string> WireStore::CompareSet(std::string_view key,
                                                  std::string_view expected,
                                                  std::string_view desired) {
  Call call(*this, "CompareSet");
  call.Op(Opcode::kCompareSet).Key(key).Value(expected).Value(desired);
  return call.SendAndRead<std::string>(&StoreConnection::ReadBytes);
}

absl::StatusOr<bool> WireStore::Check(absl::Span<const std::string> keys) {
  Call call(*this, "Check");
  if (keys.empty()) {
    TANDEM_RETURN_IF_ERROR(call.SendNothing());
    return true;
  }
  call.Op(Opcode::kCheck).Keys(keys);
  TANDEM_ASSIGN_OR_RETURN(
      const uint8_t presence,
      call.SendAndRead<uint8_t>(&StoreConnection::Read<uint8_t>));
  return presence == protocol::kAllPresent;
}

absl::Status WireStore::Wait(absl::Span<const std::string> keys,
                             absl::Duration timeout) {
  Call call(*this, "Wait");
  if (keys.empty()) return call.SendPing(timeout);
  return call.Op(Opcode::kWait).Keys(keys).SendAndAwait(timeout, "not set");
}

absl::Status WireStore::Barrier(std::string_view key, int64_t size,
                                absl::Duration timeout) {
  Call call(*this, "Barrier");
  if (size < 1) {
    return call.AnnotateError(InvalidArgument("the size is %d", size));
  }
  const Deadline deadline = Deadline::After(timeout);
  call.Op(Opcode::kBarrier).Key(key).Integer(size);
  if (!pool_->server_lacks_barrier()) {
    absl::Status status = call.SendAndAwait(timeout, "not complete");
    // Only a server that lacks the opcode is sure not to have counted this
    // arrival before it hung up.
    if (!call.MayBeRefusal(status) || !HangsUpOnBarrier(*pool_, deadline)) {
      return status;
    }
    pool_->set_server_lacks_barrier();
  }
  const auto fall_back = [&](StoreConnection& connection) {
    return BarrierWithoutOpcode(connection, std::string(kKeyPrefix).append(key),
                                size, deadline);
  };
  TANDEM_ASSIGN_OR_RETURN(const bool opened,
                          call.Run<bool>(deadline, fall_back));
  return opened ? absl::OkStatus()
                : call.AnnotateError(TimedOut("not complete", timeout));
}

absl::StatusOr<bool> WireStore::Delete(std::string_view key) {
  Call call(*this, "Delete");
  call.Op(Opcode::kDelete).Key(key);
  TANDEM_ASSIGN_OR_RETURN(
      const int64_t deleted,
      call.SendAndRead<int64_t>(&StoreConnection::Read<int64_t>));
  return deleted != 0;
}

absl::StatusOr<std::vector<std::string>> WireStore::ListKeys() {
  using Keys = std::vector<std::string>;
  const auto read = [](StoreConnection& connection) -> absl::StatusOr<Keys> {
    Keys keys;
    size_t bytes = 0;
    TANDEM_ASSIGN_OR_RETURN(const uint64_t count, connection.Read<uint64_t>());
    for (uint64_t i = 0; i < count; ++i) {
      TANDEM_ASSIGN_OR_RETURN(const std::string key, connection.ReadBytes());
      bytes += sizeof(uint64_t) + key.size();
      if (bytes > protocol::kMaxMessageBytes) {
        return ResourceExhausted("the keys exceed the limit of %d bytes",
                                 protocol::kMaxMessageBytes);
      }
      if (key.starts_with(kKeyPrefix)) {
        keys.push_back(key.substr(kKeyPrefix.size()));
      }
    }
    return keys;
  };
  return Call(*this, "ListKeys").Op(Opcode::kListKeys).SendAndRead<Keys>(read);
}

absl::StatusOr<int64_t> WireStore::NumKeys() {
  return Call(*this, "NumKeys")
      .Op(Opcode::kNumKeys)
      .SendAndRead<int64_t>(&StoreConnection::Read<int64_t>);
}

absl::Status WireStore::QueuePush(std::string_view name,
                                  std::string_view value) {
  return Call(*this, "QueuePush")
      .Op(Opcode::kQueuePush)
      .Key(name)
      .Value(value)
      .SendAndConfirm();
}

absl::StatusOr<std::string> WireStore::QueuePop(std::string_view name,
                                                absl::Duration timeout) {
  Call call(*this, "QueuePop");
  const std::string wait =
      call.Op(Opcode::kWait).Integer<uint64_t>(1).Key(name).TakeRequest();
  call.Op(Opcode::kQueuePop).Key(name);
  return call.WaitAndRead<std::string>(
      wait, timeout, /*reads_first=*/false,
      [](StoreConnection& connection) -> Attempt<std::string> {
        TANDEM_ASSIGN_OR_RETURN(const int64_t length,
                                connection.Read<int64_t>());
        if (length == 0) return std::nullopt;
        TANDEM_ASSIGN_OR_RETURN(std::string value, connection.ReadBytes());
        return value;
      });
}

absl::StatusOr<int64_t> WireStore::QueueLength(std::string_view name) {
  Call call(*this, "QueueLength");
  return call.Op(Opcode::kQueueLength)
      .Key(name)
      .SendAndRead<int64_t>(&StoreConnection::Read<int64_t>);
}

void WireStore::Close() { pool_->Close(); }

}  // namespace tandem::c10d
