// The functions of the C ABI for stores, their servers and their values.

#include <memory>
#include <string>

#include "tandem/c10d/store/file_store.h"
#include "tandem/c10d/store/tcp_store.h"
#include "tandem/capi/bindings/boundary.h"
#include "tandem/capi/bindings/callback_store.h"

// Functions with C linkage are the same in every namespace, so this defines
// those that tandem.h declares.
namespace tandem::capi {
extern "C" {

const char* tandem_bytes_data(const tandem_bytes* bytes) {
  return bytes != nullptr ? bytes->value.c_str() : "";
}

size_t tandem_bytes_size(const tandem_bytes* bytes) {
  return bytes != nullptr ? bytes->value.size() : 0;
}

tandem_error* tandem_bytes_create(const void* data, size_t size,
                                  tandem_bytes** bytes) {
  return MakeHandle(bytes, [&]() -> absl::StatusOr<std::string> {
    TANDEM_RETURN_IF_ERROR(CheckNotNull({{data, "data", size > 0}}));
    return std::string(ToView(data, size));
  });
}

void tandem_bytes_free(tandem_bytes* bytes) { delete bytes; }

tandem_error* tandem_store_server_start(const char* host, int port,
                                        tandem_store_server** server) {
  return MakeHandle(
      server, [&]() -> absl::StatusOr<std::unique_ptr<c10d::TcpStoreServer>> {
        TANDEM_RETURN_IF_ERROR(CheckNotNull({{host, "host"}}));
        return c10d::TcpStoreServer::Start(host, port);
      });
}

int tandem_store_server_port(const tandem_store_server* server) {
  return server != nullptr ? server->server->port() : -1;
}

void tandem_store_server_stop(tandem_store_server* server) { delete server; }

tandem_error* tandem_store_connect(const char* host, int port,
                                   tandem_milliseconds timeout,
                                   tandem_store** store) {
  return MakeHandle(store,
                    [&]() -> absl::StatusOr<std::shared_ptr<c10d::Store>> {
                      TANDEM_RETURN_IF_ERROR(CheckNotNull({{host, "host"}}));
                      return c10d::TcpStore::Connect(
                          host, port, {.timeout = ToDuration(timeout)});
                    });
}

tandem_error* tandem_store_open_file(const char* path,
                                     tandem_milliseconds timeout,
                                     tandem_store** store) {
  return MakeHandle(
      store, [&]() -> absl::StatusOr<std::shared_ptr<c10d::Store>> {
        TANDEM_RETURN_IF_ERROR(CheckNotNull({{path, "path"}}));
        return c10d::FileStore::Open(path, {.timeout = ToDuration(timeout)});
      });
}

tandem_error* tandem_store_from_callbacks(
    const tandem_store_callbacks* callbacks, tandem_store** store) {
  return MakeHandle(store,
                    [&]() -> absl::StatusOr<std::shared_ptr<c10d::Store>> {
        TANDEM_ASSIGN_OR_RETURN(const tandem_store_callbacks known,
                                ReadStruct(callbacks, "tandem_store_callbacks"));
                      return NewCallbackStore(known);
                    });
}

tandem_error* tandem_store_set(tandem_store* store, const char* key,
                               const void* value, size_t size) {
  return Guard([&]() -> absl::Status {
    TANDEM_RETURN_IF_ERROR(CheckNotNull(
        {{store, "store"}, {key, "key"}, {value, "value", size > 0}}));
    return store->store->Set(key, ToView(value, size));
  });
}

tandem_error* tandem_store_get(tandem_store* store, const char* key,
                               tandem_milliseconds timeout,
                               tandem_bytes** value) {
  return MakeHandle(value, [&]() -> absl::StatusOr<std::string> {
    TANDEM_RETURN_IF_ERROR(CheckNotNull({{store, "store"}, {key, "key"}}));
    return store->store->Get(key, ToDuration(timeout));
  });
}

tandem_error* tandem_store_add(tandem_store* store, const char* key,
                               int64_t amount, int64_t* total) {
  return Guard([&]() -> absl::Status {
    TANDEM_RETURN_IF_ERROR(
        CheckNotNull({{store, "store"}, {key, "key"}, {total, "total"}}));
    TANDEM_ASSIGN_OR_RETURN(*total, store->store->Add(key, amount));
    return absl::OkStatus();
  });
}

tandem_error* tandem_store_append(tandem_store* store, const char* key,
                                  const void* value, size_t size) {
  return Guard([&]() -> absl::Status {
    TANDEM_RETURN_IF_ERROR(CheckNotNull(
        {{store, "store"}, {key, "key"}, {value, "value", size > 0}}));
    return store->store->Append(key, ToView(value, size));
  });
}

tandem_error* tandem_store_compare_set(tandem_store* store, const char* key,
                                       const void* expected,
                                       size_t expected_size,
                                       const void* desired, size_t desired_size,
                                       tandem_bytes** current) {
  return MakeHandle(current, [&]() -> absl::StatusOr<std::string> {
    TANDEM_RETURN_IF_ERROR(
        CheckNotNull({{store, "store"},
                      {key, "key"},
                      {expected, "expected", expected_size > 0},
                      {desired, "desired", desired_size > 0}}));
    return store->store->CompareSet(key, ToView(expected, expected_size),
                                    ToView(desired, desired_size));
  });
}

tandem_error* tandem_store_remove(tandem_store* store, const char* key,
                                  int* existed) {
  return Guard([&]() -> absl::Status {
    TANDEM_RETURN_IF_ERROR(
        CheckNotNull({{store, "store"}, {key, "key"}, {existed, "existed"}}));
    TANDEM_ASSIGN_OR_RETURN(*existed, store->store->Delete(key));
    return absl::OkStatus();
  });
}

void tandem_store_release(tandem_store* store) { delete store; }

}  // extern "C"
}  // namespace tandem::capi
