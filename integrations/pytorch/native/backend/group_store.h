#ifndef TANDEM_INTEGRATIONS_PYTORCH_NATIVE_BACKEND_GROUP_STORE_H_
#define TANDEM_INTEGRATIONS_PYTORCH_NATIVE_BACKEND_GROUP_STORE_H_

#include <chrono>
#include <cstdint>
#include <memory>
#include <string>
#include <torch/csrc/distributed/c10d/Store.hpp>
#include <vector>

#include "tandem/integrations/pytorch/native/owned.h"

namespace tandem::pytorch {

// Offers the store from tandem_group_store to PyTorch, which makes subgroups on
// it. It uses the job's own client, which reconnects to a restarted server, and
// its keys are deleted when the group is replaced. It cannot count or list
// keys, and has no queues.
//
// Thread-safe.
class GroupStore final : public c10d::Store {
 public:
  using Bytes = std::vector<uint8_t>;
  using Keys = std::vector<std::string>;

  // `host` is the host of the store's server. `timeout` limits a wait for keys.
  GroupStore(tandem_group* group, std::string host,
             std::chrono::milliseconds timeout);

  const std::string& host() const { return host_; }

  // These override c10d::Store. Ctrl-C ends a wait for keys.
  c10::intrusive_ptr<c10d::Store> clone() override;
  void set(const std::string& key, const Bytes& value) override;
  void append(const std::string& key, const Bytes& value) override;
  Bytes compareSet(const std::string& key, const Bytes& expected,
                   const Bytes& desired) override;
  Bytes get(const std::string& key) override;
  int64_t add(const std::string& key, int64_t amount) override;
  bool deleteKey(const std::string& key) override;
  bool check(const Keys& keys) override;
  int64_t getNumKeys() override;
  void wait(const Keys& keys) override { wait(keys, timeout_); }
  void wait(const Keys& keys,
            const std::chrono::milliseconds& timeout) override;

 private:
  // Returns the value of `key`, or null if it is still missing after `timeout`.
  Owned<tandem_bytes> Find(const std::string& key,
                           tandem_milliseconds timeout) const;

  // Returns the value of `key`. Throws if it is still missing after `timeout`,
  // unless that is zero.
  Owned<tandem_bytes> Await(const std::string& key,
                            std::chrono::milliseconds timeout) const;

  std::shared_ptr<tandem_store> store_;
  const std::string host_;
};

}  // namespace tandem::pytorch

#endif  // TANDEM_INTEGRATIONS_PYTORCH_NATIVE_BACKEND_GROUP_STORE_H_
