#include "tandem/c10d/store/tcp_store.h"

#include <functional>
#include <optional>
#include <utility>

#include "absl/strings/escaping.h"
#include "tandem/c10d/store/connection_pool.h"
#include "tandem/c10d/store/protocol.h"
#include "tandem/core/os/socket.h"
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

absl::Status TimedOut(absl::Duration timeout) {
  return DeadlineExceeded("not set within %s", absl::FormatDuration(timeout));
}

}  // namespace

// Builds one call's requests and runs it. The server's only answer to a broken
// limit is to hang up, so the limits are checked here.
class TcpStore::Call {
 public:
  Call(const TcpStore& store, const char* name) : store_(store), name_(name) {}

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

  Call& Keys(absl::Span<const std::string> keys) {
    if (!IsWithin(keys.size(), protocol::kMaxKeysPerRequest, "keys")) {
      return *this;
    }
    Integer<uint64_t>(keys.size());
    for (const std::string& key : keys) Key(key);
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

  absl::Status Fail(const absl::Status& cause) const {
    std::string keys = first_key_ ? Quote(*first_key_) : "";
    if (other_keys_ > 0) {
      absl::StrAppendFormat(&keys, " and %d more", other_keys_);
    }
    return Annotate(cause, absl::StrFormat("%s(%s) on the store at %s", name_,
                                           keys, store_.endpoint_));
  }

 private:
  bool IsWithin(size_t count, size_t limit, const char* what) {
    if (count > limit) {
      error_.Update(
          InvalidArgument("%d %s exceed the limit of %d", count, what, limit));
    }
    return error_.ok();
  }

  const TcpStore& store_;
  const char* name_;
  std::optional<std::string_view> first_key_;
  size_t other_keys_ = 0;
  std::string request_;
  absl::Status error_;
};

absl::StatusOr<std::shared_ptr<TcpStore>> TcpStore::Connect(
    std::string_view host, int port, const TcpStoreOptions& options) {
  std::string endpoint = HostPort(host, port);
  const std::string context = "cannot connect to the store at " + endpoint;
  if (port < 1 || port > 65535) {
    return InvalidArgument("%s: a port is from 1 to 65535", context);
  }
  auto pool = std::make_unique<ConnectionPool>(port);
  TANDEM_RETURN_IF_ERROR(Annotate(
      pool->Open(host, options.connect_timeout.value_or(options.timeout),
                 options.handshake_timeout),
      context));
  return std::shared_ptr<TcpStore>(
      new TcpStore(std::move(endpoint), options.timeout, std::move(pool)));
}

TcpStore::TcpStore(std::string endpoint, absl::Duration timeout,
                   std::unique_ptr<ConnectionPool> pool)
    : endpoint_(std::move(endpoint)),
      timeout_(timeout),
      pool_(std::move(pool)) {}

TcpStore::~TcpStore() = default;

absl::Status TcpStore::Set(std::string_view key, std::string_view value) {
  return Call(*this, "Set").Op(Opcode::kSet).Key(key).Value(value).Tell();
}

absl::StatusOr<std::string> TcpStore::Get(std::string_view key,
                                          absl::Duration timeout) {
  using MaybeValue = std::optional<std::string>;
  Call call(*this, "Get");
  const std::string wait =
      call.Op(Opcode::kWait).Integer<uint64_t>(1).Key(key).TakeRequest();
  // GET gives no bytes for a key deleted since the wait; CHECK tells that from
  // an empty value.
  const std::string get = call.Op(Opcode::kGet)
                              .Key(key)
                              .Op(Opcode::kCheck)
                              .Integer<uint64_t>(1)
                              .Key(key)
                              .TakeRequest();
  const Deadline deadline = Deadline::After(timeout);
  const auto exchange =
      [&](StoreConnection& connection) -> absl::StatusOr<MaybeValue> {
    while (true) {
      connection.set_deadline(deadline);
      TANDEM_ASSIGN_OR_RETURN(const bool appeared, connection.Wait(wait));
      if (!appeared) return MaybeValue();
      TANDEM_RETURN_IF_ERROR(connection.Send(get));
      TANDEM_ASSIGN_OR_RETURN(std::string value, connection.ReadBytes());
      TANDEM_ASSIGN_OR_RETURN(const uint8_t presence,
                              connection.Read<uint8_t>());
      if (!value.empty() || presence == protocol::kAllPresent) {
        return MaybeValue(std::move(value));
      }
    }
  };
  TANDEM_ASSIGN_OR_RETURN(MaybeValue value,
                          call.Run<MaybeValue>(deadline, exchange));
  if (!value) return call.Fail(TimedOut(timeout));
  return *std::move(value);
}

absl::StatusOr<int64_t> TcpStore::Add(std::string_view key, int64_t amount) {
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

absl::Status TcpStore::Append(std::string_view key, std::string_view value) {
  return Call(*this, "Append").Op(Opcode::kAppend).Key(key).Value(value).Tell();
}

absl::StatusOr<std::string> TcpStore::CompareSet(std::string_view key,
                                                 std::string_view expected,
                                                 std::string_view desired) {
  Call call(*this, "CompareSet");
  call.Op(Opcode::kCompareSet).Key(key).Value(expected).Value(desired);
  return call.Ask<std::string>(&StoreConnection::ReadBytes);
}

absl::StatusOr<bool> TcpStore::Check(absl::Span<const std::string> keys) {
  Call call(*this, "Check");
  call.Op(Opcode::kCheck).Keys(keys);
  TANDEM_ASSIGN_OR_RETURN(const uint8_t presence,
                          call.Ask<uint8_t>(&StoreConnection::Read<uint8_t>));
  return presence == protocol::kAllPresent;
}

absl::Status TcpStore::Wait(absl::Span<const std::string> keys,
                            absl::Duration timeout) {
  Call call(*this, "Wait");
  const std::string wait = call.Op(Opcode::kWait).Keys(keys).TakeRequest();
  const auto exchange = [&](StoreConnection& connection) {
    return connection.Wait(wait);
  };
  TANDEM_ASSIGN_OR_RETURN(const bool appeared,
                          call.Run<bool>(Deadline::After(timeout), exchange));
  return appeared ? absl::OkStatus() : call.Fail(TimedOut(timeout));
}

absl::StatusOr<bool> TcpStore::Delete(std::string_view key) {
  Call call(*this, "Delete");
  call.Op(Opcode::kDelete).Key(key);
  TANDEM_ASSIGN_OR_RETURN(const int64_t deleted,
                          call.Ask<int64_t>(&StoreConnection::Read<int64_t>));
  return deleted != 0;
}

absl::StatusOr<std::vector<std::string>> TcpStore::ListKeys() {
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

void TcpStore::Close() { pool_->Close(); }

}  // namespace tandem::c10d
