#include "tandem/integrations/pytorch/native/backend/group_store.h"

#include <algorithm>
#include <utility>

#include "tandem/integrations/pytorch/native/backend/errors.h"
#include "tandem/integrations/pytorch/native/backend/interpreter.h"

namespace tandem::pytorch {
namespace {

GroupStore::Bytes CopyOf(const Owned<tandem_bytes>& bytes) {
  const char* const data = tandem_bytes_data(bytes.get());
  return {data, data + tandem_bytes_size(bytes.get())};
}

}  // namespace

GroupStore::GroupStore(tandem_group* group, std::string host,
                       std::chrono::milliseconds timeout)
    : c10d::Store(timeout), host_(std::move(host)) {
  Owned<tandem_store> store;
  Check(tandem_group_store(group, Out(store)));
  store_ = std::move(store);
}

c10::intrusive_ptr<c10d::Store> GroupStore::clone() {
  // A wait blocks no other call, so the copy can share the client.
  return c10::make_intrusive<GroupStore>(*this);
}

void GroupStore::set(const std::string& key, const Bytes& value) {
  Check(
      tandem_store_set(store_.get(), key.c_str(), value.data(), value.size()));
}

void GroupStore::append(const std::string& key, const Bytes& value) {
  Check(tandem_store_append(store_.get(), key.c_str(), value.data(),
                            value.size()));
}

GroupStore::Bytes GroupStore::compareSet(const std::string& key,
                                         const Bytes& expected,
                                         const Bytes& desired) {
  Owned<tandem_bytes> current;
  Check(tandem_store_compare_set(store_.get(), key.c_str(), expected.data(),
                                 expected.size(), desired.data(),
                                 desired.size(), Out(current)));
  return CopyOf(current);
}

GroupStore::Bytes GroupStore::get(const std::string& key) {
  return CopyOf(Await(key, timeout_));
}

int64_t GroupStore::add(const std::string& key, int64_t amount) {
  int64_t total = 0;
  Check(tandem_store_add(store_.get(), key.c_str(), amount, &total));
  return total;
}

bool GroupStore::deleteKey(const std::string& key) {
  int existed = 0;
  Check(tandem_store_remove(store_.get(), key.c_str(), &existed));
  return existed != 0;
}

bool GroupStore::check(const Keys& keys) {
  return std::ranges::all_of(
      keys, [this](const std::string& key) { return Find(key, 0) != nullptr; });
}

int64_t GroupStore::getNumKeys() {
  Fail("the store of a group from init_job cannot count its keys");
}

void GroupStore::wait(const Keys& keys,
                      const std::chrono::milliseconds& timeout) {
  for (const std::string& key : keys) Await(key, timeout);
}

Owned<tandem_bytes> GroupStore::Find(const std::string& key,
                                     tandem_milliseconds timeout) const {
  Owned<tandem_bytes> value;
  Owned<tandem_error> error(
      tandem_store_get(store_.get(), key.c_str(), timeout, Out(value)));
  if (tandem_error_code(error.get()) != TANDEM_DEADLINE_EXCEEDED) {
    Check(error.release());
  }
  return value;
}

Owned<tandem_bytes> GroupStore::Await(const std::string& key,
                                      std::chrono::milliseconds timeout) const {
  Owned<tandem_bytes> value;
  const auto wait_for = [&](int64_t milliseconds) {
    value = Find(key, milliseconds);
    return value != nullptr;
  };
  if (!WaitInterruptibly(wait_for, timeout)) {
    C10_THROW_ERROR(DistStoreError, c10::str("tandem: the key \"", key,
                                             "\" did not appear within ",
                                             timeout.count(), " ms"));
  }
  return value;
}

}  // namespace tandem::pytorch
