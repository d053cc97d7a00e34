#include "tandem/c10d/store/wire_store.h"

#include <algorithm>
#include <functional>
#include <optional>
#include <utility>

#include "absl/strings/escaping.h"
#include "tandem/c10d/store/client/connection_pool.h"
#include "tandem/c10d/store/wire/protocol.h"
#include "tandem/core/status.h"

namespace tandem::c10d {
namespace {

using protocol::Opcode;

// PyTorch's client puts this before every key, and so must we to share keys.
constexpr std::string_view kKeyPrefix = "/";

std::string Quote(std::string_view key) {
  constexpr size_t kShown = 100;
  return absl::StrFormat("\"%s\"%s",
                         absl::CHexEscape(std::string(key.substr(0, kShown))),
                         key.size() > kShown ? "..." : "");
}

absl::Status TimedOut(const char* state, absl::Duration timeout) {
  return DeadlineExceeded("%s within %s", state, absl::FormatDuration(timeout));
}

// Holds nothing if another client got in between a wait and its request.
template <typename T>
using Attempt = absl::StatusOr<std::optional<T>>;

}  // namespace

// Builds one call's requests and runs it. The server's only answer to a broken
// limit is to hang up, so the limits are checked here.
class WireStore::Call {
 public:
  Call(const WireStore& store, const char* name) : store_(store), name_(name) {}

  Call& Op(Opcode opcode) { return Integer(opcode); }

  template <typename T>
  Call& Integer(T value) {
    protocol::Put(request_, value);
    return *this;
  }

  Call& Key(std::string_view key) {
    if (!first_key_) first_key_ = key;
    if (IsWithin(key.size(), protocol::kMaxKeyBytes - kKeyPrefix.size(),
                 "bytes of key")) {
      Integer<uint64_t>(kKeyPrefix.size() + key.size());
      request_.append(kKeyPrefix).append(key);
    }
    return *this;
  }

  // Each key is followed by its value, if there are any.
  Call& Keys(absl::Span<const std::string> keys,
             absl::Span<const std::string> values = {}) {
    if (!IsWithin(keys.size(), protocol::kMaxKeysPerRequest, "keys")) {
      return *this;
    }
    Integer<uint64_t>(keys.size());
    for (size_t i = 0; i < keys.size(); ++i) {
      Key(keys[i]);
      if (!values.empty()) Value(values[i]);
    }
    other_keys_ = keys.empty() ? 0 : keys.size() - 1;
    IsWithin(request_.size(), protocol::kMaxMessageBytes, "bytes of request");
    return *this;
  }

  Call& Value(std::string_view value) {
    if (IsWithin(value.size(), protocol::kMaxValueBytes, "bytes of value")) {
      protocol::PutBytes(request_, value);
    }
    return *this;
  }

  std::string TakeRequest() { return std::exchange(request_, {}); }

  // Gives `exchange` a connection, and returns the StatusOr<T> that it does.
  template <typename T, typename F>
  absl::StatusOr<T> Run(Deadline deadline, F exchange) {
    if (!error_.ok()) return Fail(error_);
    absl::StatusOr<T> result;
    const absl::Status status =
        store_.pool_->With(deadline, [&](StoreConnection& connection) {
          result = exchange(connection);
          return result.status();
        });
    if (!status.ok()) return Fail(status);
    return result;
  }

  // Sends the request, and reads its reply with `read`.
  template <typename T, typename F>
  absl::StatusOr<T> Ask(F read) {
    return Run<T>(Deadline::After(store_.timeout_),
                  [&](StoreConnection& connection) -> absl::StatusOr<T> {
                    TANDEM_RETURN_IF_ERROR(connection.Send(request_));
                    return std::invoke(read, connection);
                  });
  }

  // Sends a request that has no reply.
  absl::Status Tell() {
    return Run<bool>(Deadline::After(store_.timeout_),
                     [&](StoreConnection& connection) -> absl::StatusOr<bool> {
                       TANDEM_RETURN_IF_ERROR(
                           connection.SendAndConfirm(TakeRequest()));
                       return true;
                     })
        .status();
  }

  // Sends a request that the server answers when it has ended a wait.
  absl::Status Await(absl::Duration timeout, const char* unfinished) {
    const auto wait = [&](StoreConnection& connection) {
      return connection.Wait(request_);
    };
    TANDEM_ASSIGN_OR_RETURN(const bool ended,
                            Run<bool>(Deadline::After(timeout), wait));
    return ended ? absl::OkStatus() : Fail(TimedOut(unfinished, timeout));
  }

  // Sends `wait` and then the request, until `read` gets an Attempt<T> that
  // holds something.
  template <typename T, typename F>
  absl::StatusOr<T> AskWhenReady(const std::string& wait,
                                 absl::Duration timeout, F read) {
    const Deadline deadline = Deadline::After(timeout);
    const auto exchange = [&](StoreConnection& connection) -> Attempt<T> {
      do {
        connection.set_deadline(deadline);
        TANDEM_ASSIGN_OR_RETURN(const bool ready, connection.Wait(wait));
        if (!ready) break;
        TANDEM_RETURN_IF_ERROR(connection.Send(request_));
        Attempt<T> attempt = read(connection);
        if (!attempt.ok() || attempt->has_value()) return attempt;
      } while (!deadline.Expired());
      return std::nullopt;
    };
    TANDEM_ASSIGN_OR_RETURN(std::optional<T> value,
                            Run<std::optional<T>>(deadline, exchange));
    if (!value) return Fail(TimedOut("not set", timeout));
    return *std::move(value);
  }

  absl::Status Fail(const absl::Status& cause) const {
    std::string keys = first_key_ ? Quote(*first_key_) : "";
    if (other_keys_ > 0) {
      absl::StrAppendFormat(&keys, " and %d more", other_keys_);
    }
    return Annotate(cause, absl::StrFormat("%s(%s) on the store %s", name_,
                                           keys, store_.place_));
  }

 private:
  bool IsWithin(size_t count, size_t limit, const char* what) {
    if (count > limit) {
      error_.Update(
          InvalidArgument("%d %s exceed the limit of %d", count, what, limit));
    }
    return error_.ok();
  }

  const WireStore& store_;
  const char* name_;
  std::optional<std::string_view> first_key_;
  size_t other_keys_ = 0;
  std::string request_;
  absl::Status error_;
};

WireStore::WireStore(std::string place, absl::Duration timeout,
                     std::unique_ptr<ConnectionPool> pool)
    : place_(std::move(place)), timeout_(timeout), pool_(std::move(pool)) {}

WireStore::~WireStore() = default;

absl::Status WireStore::Set(std::string_view key, std::string_view value) {
  return Call(*this, "Set").Op(Opcode::kSet).Key(key).Value(value).Tell();
}

absl::StatusOr<std::string> WireStore::Get(std::string_view key,
                                           absl::Duration timeout) {
  TANDEM_ASSIGN_OR_RETURN(std::vector<std::string> values,
                          Fetch("Get", {std::string(key)}, timeout));
  return std::move(values[0]);
}

absl::StatusOr<std::vector<std::string>> WireStore::MultiGet(
    absl::Span<const std::string> keys, absl::Duration timeout) {
  return Fetch("MultiGet", keys, timeout);
}

absl::StatusOr<std::vector<std::string>> WireStore::Fetch(
    const char* name, absl::Span<const std::string> keys,
    absl::Duration timeout) {
  using Values = std::vector<std::string>;
  Call call(*this, name);
  const std::string wait = call.Op(Opcode::kWait).Keys(keys).TakeRequest();
  // A key that was deleted since the wait gives no bytes; CHECK tells that from
  // an empty value.
  call.Op(Opcode::kMultiGet).Keys(keys).Op(Opcode::kCheck).Keys(keys);
  return call.AskWhenReady<Values>(
      wait, timeout, [&](StoreConnection& connection) -> Attempt<Values> {
        Values values(keys.size());
        for (std::string& value : values) {
          TANDEM_ASSIGN_OR_RETURN(value, connection.ReadBytes());
        }
        TANDEM_ASSIGN_OR_RETURN(const uint8_t presence, connection.Read<uint8_t>());
        if (presence != protocol::kAllPresent &&
            std::ranges::any_of(values, &std::string::empty)) {
          return std::nullopt;
        }
        return values;
      });
}

absl::Status WireStore::MultiSet(absl::Span<const std::string> keys,
                                 absl::Span<const std::string> values) {
  Call call(*this, "MultiSet");
  if (keys.size() != values.size()) {
    return call.Fail(
        InvalidArgument("%d keys have %d values", keys.size(), values.size()));
  }
  return call.Op(Opcode::kMultiSet).Keys(keys, values).Tell();
}

absl::StatusOr<int64_t> WireStore::Add(std::string_view key, int64_t amount) {
  Call call(*this, "Add");
  absl::StatusOr<int64_t> total =
      call.Op(Opcode::kAdd)
          .Key(key)
          .Integer(amount)
          .Ask<int64_t>(&StoreConnection::Read<int64_t>);
  if (!absl::IsUnavailable(total.status())) return total;
  return Unavailable("%s (a store also hangs up if the value is not a number)",
                     total.status().message());
}

absl::Status WireStore::Append(std::string_view key, std::string_view value) {
  return Call(*this, "Append").Op(Opcode::kAppend).Key(key).Value(value).Tell();
}

absl::StatusOr<std::string> WireStore::CompareSet(std::string_view key,
                                                  std::string_view expected,
                                                  std::string_view desired) {
  Call call(*this, "CompareSet");
  call.Op(Opcode::kCompareSet).Key(key).Value(expected).Value(desired);
  return call.Ask<std::string>(&StoreConnection::ReadBytes);
}

absl::StatusOr<bool> WireStore::Check(absl::Span<const std::string> keys) {
  Call call(*this, "Check");
  call.Op(Opcode::kCheck).Keys(keys);
  TANDEM_ASSIGN_OR_RETURN(const uint8_t presence,
                          call.Ask<uint8_t>(&StoreConnection::Read<uint8_t>));
  return presence == protocol::kAllPresent;
}

absl::Status WireStore::Wait(absl::Span<const std::string> keys,
                             absl::Duration timeout) {
  return Call(*this, "Wait")
      .Op(Opcode::kWait)
      .Keys(keys)
      .Await(timeout, "not set");
}

absl::Status WireStore::Barrier(std::string_view key, int64_t size,
                                absl::Duration timeout) {
  Call call(*this, "Barrier");
  if (size < 1) return call.Fail(InvalidArgument("the size is %d", size));
  return call.Op(Opcode::kBarrier)
      .Key(key)
      .Integer(size)
      .Await(timeout, "not complete");
}

absl::StatusOr<bool> WireStore::Delete(std::string_view key) {
  Call call(*this, "Delete");
  call.Op(Opcode::kDelete).Key(key);
  TANDEM_ASSIGN_OR_RETURN(const int64_t deleted,
                          call.Ask<int64_t>(&StoreConnection::Read<int64_t>));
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
  return Call(*this, "ListKeys").Op(Opcode::kListKeys).Ask<Keys>(read);
}

absl::StatusOr<int64_t> WireStore::NumKeys() {
  return Call(*this, "NumKeys")
      .Op(Opcode::kNumKeys)
      .Ask<int64_t>(&StoreConnection::Read<int64_t>);
}

absl::Status WireStore::QueuePush(std::string_view name,
                                  std::string_view value) {
  return Call(*this, "QueuePush")
      .Op(Opcode::kQueuePush)
      .Key(name)
      .Value(value)
      .Tell();
}

absl::StatusOr<std::string> WireStore::QueuePop(std::string_view name,
                                                absl::Duration timeout) {
  Call call(*this, "QueuePop");
  const std::string wait =
      call.Op(Opcode::kWait).Integer<uint64_t>(1).Key(name).TakeRequest();
  call.Op(Opcode::kQueuePop).Key(name);
  return call.AskWhenReady<std::string>(
      wait, timeout, [](StoreConnection& connection) -> Attempt<std::string> {
        TANDEM_ASSIGN_OR_RETURN(const int64_t length, connection.Read<int64_t>());
        if (length == 0) return std::nullopt;
        TANDEM_ASSIGN_OR_RETURN(std::string value, connection.ReadBytes());
        return value;
      });
}

absl::StatusOr<int64_t> WireStore::QueueLength(std::string_view name) {
  Call call(*this, "QueueLength");
  return call.Op(Opcode::kQueueLength)
      .Key(name)
      .Ask<int64_t>(&StoreConnection::Read<int64_t>);
}

void WireStore::Close() { pool_->Close(); }

}  // namespace tandem::c10d
