#ifndef TANDEM_C10D_STORE_SERVER_KEY_TABLE_H_
#define TANDEM_C10D_STORE_SERVER_KEY_TABLE_H_

#include <cstdint>
#include <deque>
#include <optional>
#include <string>
#include <string_view>

#include "absl/container/flat_hash_map.h"
#include "absl/container/flat_hash_set.h"
#include "absl/hash/hash.h"
#include "absl/status/status.h"
#include "absl/status/statusor.h"
#include "tandem/c10d/store/wire/protocol.h"

namespace tandem::c10d {

// A store server without its sockets: the keys, the queues, who waits for what,
// and the reply to each request.
//
// Thread-compatible.
class KeyTable {
 public:
  // One connection. It has at most one wait pending.
  class Client {
   public:
    virtual ~Client() = default;

    // Replies that have not been sent yet.
    std::string& output() { return output_; }

    size_t awaited_bytes() const { return awaited_bytes_; }

    // Says that another client's request has added to output(). It must not
    // call back into the table.
    virtual void OnWoken() = 0;

   private:
    friend class KeyTable;

    std::string output_;
    bool validated_ = false;
    std::optional<uint32_t> id_;  // The number in its first ping.
    size_t awaited_bytes_ = 0;    // What its wait takes.
    absl::flat_hash_set<std::string> awaited_keys_;
  };

  // See TcpStoreServerOptions::max_bytes.
  explicit KeyTable(size_t max_bytes = SIZE_MAX) : max_bytes_(max_bytes) {}

  // Appends the reply, if any, to the client's output. The protocol has no
  // error reply: after an error, Disconnect the client.
  absl::Status Handle(const protocol::Request& request, Client& client);

  // Must be called before a client is destroyed.
  void Disconnect(Client& client) { CancelWait(client); }

  // See protocol::kRefusalPrefix. Only the latest are kept.
  void NoteRefusal(const Client& client, const absl::Status& reason);

  size_t bytes() const { return bytes_; }
  bool empty() const { return values_.empty() && queues_.empty(); }

 private:
  // Hashes strings and views alike, so that a look-up copies no key.
  struct KeyHash {
    using is_transparent = void;
    size_t operator()(std::string_view key) const {
      return absl::Hash<std::string_view>()(key);
    }
  };
  template <typename Value>
  using ByKey =
      absl::flat_hash_map<std::string, Value, KeyHash, std::equal_to<>>;

  bool IsPresent(std::string_view key) const {
    return values_.contains(key) || queues_.contains(key);
  }
  std::string_view Find(std::string_view key) const;
  absl::Status CheckRoom(const protocol::Request& request) const;
  std::string& Entry(std::string_view key);
  bool Delete(std::string_view key);
  void Set(std::string_view key, std::string_view value);
  std::string_view CompareSet(std::string_view key, std::string_view expected,
                              std::string_view desired);
  absl::Status Append(std::string_view key, std::string_view value);
  absl::StatusOr<int64_t> Increase(std::string_view key, int64_t amount);
  absl::Status JoinBarrier(std::string_view key, int64_t size, Client& client);
  void Pop(std::string_view key, std::string& reply);
  absl::Status PutValues(const protocol::Request& request,
                         std::string& reply) const;
  absl::Status PutKeys(std::string& reply) const;

  void Await(std::string_view key, Client& client);
  void Wake(std::string_view key);
  void CancelWait(Client& client);

  const size_t max_bytes_;
  size_t bytes_ = 0;
  std::deque<std::pair<std::string, std::string>> refusals_;  // Key and reason.
  ByKey<std::string> values_;
  ByKey<std::deque<std::string>> queues_;  // None is empty.
  ByKey<absl::flat_hash_set<Client*>> waiters_;
};

}  // namespace tandem::c10d

#endif  // TANDEM_C10D_STORE_SERVER_KEY_TABLE_H_
