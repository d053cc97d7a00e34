load("//tools/build:defs.bzl", "tandem_benchmark", "tandem_library", "tandem_test", "tandem_test_library")

# The Store interface and its implementations, with the server of the TCP store.
tandem_library(
    name = "store",
    srcs = [
        "client/prefix_store.cc",
        "client/tcp_store.cc",
        "client/wire_store.cc",
        "local/file_store.cc",
        "local/memory_store.cc",
        "server/tcp_store_server.cc",
    ],
    hdrs = [
        "file_store.h",
        "memory_store.h",
        "prefix_store.h",
        "store.h",
        "tcp_store.h",
        "tcp_store_server.h",
        "wire_store.h",
    ],
    implementation_deps = [
        ":grace_period",
        ":name_lookup",
        ":wire",
        "//core",
        "//core/os",
        "//core/os:back_off",
        "//core/os:host",
        "//core/os:keepalive",
        "@asio//:asio_no_openssl",
        "@com_google_absl//absl/strings",
    ],
    private_hdrs = ["server/server_connection.h"],
    visibility = ["//visibility:public"],
    deps = [
        "@com_google_absl//absl/status",
        "@com_google_absl//absl/status:statusor",
        "@com_google_absl//absl/time",
        "@com_google_absl//absl/types:span",
    ],
)

# What the stores are built from: the protocol, client connections, the key table and the journals.
tandem_library(
    name = "wire",
    srcs = [
        "client/barrier_fallback.cc",
        "client/connection.cc",
        "client/connection_pool.cc",
        "journal/file_io.cc",
        "journal/record_file.cc",
        "journal/session_table.cc",
        "journal/table_journal.cc",
        "local/journal.cc",
        "local/local_table.cc",
        "server/key_table.cc",
        "server/transit_allowance.cc",
        "wire/protocol.cc",
    ],
    hdrs = [
        "client/barrier_fallback.h",
        "client/connection.h",
        "client/connection_pool.h",
        "journal/file_io.h",
        "journal/record_file.h",
        "journal/session_table.h",
        "journal/table_journal.h",
        "local/journal.h",
        "local/local_table.h",
        "server/input_buffer.h",
        "server/key_table.h",
        "server/transit_allowance.h",
        "wire/protocol.h",
    ],
    visibility = ["//tests/fuzz:__pkg__"],
    deps = [
        ":grace_period",
        "//core",
        "//core/os",
        "//core/os:back_off",
        "//core/os:files",
        "@com_google_absl//absl/cleanup",
        "@com_google_absl//absl/container:flat_hash_set",
        "@com_google_absl//absl/container:node_hash_map",
        "@com_google_absl//absl/functional:function_ref",
        "@com_google_absl//absl/hash",
        "@com_google_absl//absl/status",
        "@com_google_absl//absl/status:statusor",
        "@com_google_absl//absl/strings",
        "@com_google_absl//absl/strings:str_format",
        "@com_google_absl//absl/time",
        "@com_google_absl//absl/types:span",
    ],
)

# The least time that a server or the resolver gets to answer.
tandem_library(
    name = "grace_period",
    hdrs = ["client/grace_period.h"],
    deps = [
        "//core",
        "@com_google_absl//absl/time",
    ],
)

# Waits for the name of a store's host to resolve.
tandem_library(
    name = "name_lookup",
    srcs = ["client/name_lookup.cc"],
    hdrs = ["client/name_lookup.h"],
    implementation_deps = [
        ":grace_period",
        "//core/os",
        "//core/os:back_off",
        "//core/os:host",
        "@com_google_absl//absl/time",
    ],
    visibility = ["//c10d:__pkg__"],
    deps = [
        "//core",
        "@com_google_absl//absl/status:statusor",
    ],
)

# Tests all kinds of store, and the server's protocol byte for byte.
tandem_test(
    name = "store_test",
    srcs = [
        "client/host_test.cc",
        "client/old_server_test.cc",
        "client/retry_test.cc",
        "client/store_test.cc",
        "client/tcp_store_test.cc",
        "journal/journal_file_test.cc",
        "journal/restart_test.cc",
        "local/file_store_test.cc",
        "server/accounting_test.cc",
        "server/overload_test.cc",
        "wire/wire_test.cc",
    ],
    data = [
        "testdata/version_1.journal",
        "testdata/version_1.store",
        "//tools/store_server",
    ],
    linkopts = ["-Wl,--wrap=fdatasync"],  # See journal/journal_file_test.cc.
    deps = [
        ":store",
        ":testing",
        ":wire",
        "//core",
        "//core/os",
        "//core/os:network",
        "//tests/harness:matchers",
        "//tests/harness:reserved_port",
        "@com_google_googletest//:gtest_main",
    ],
)

# Doubles for tests: a name service, an older PyTorch server, a server to restart, and another
# grace period.
tandem_test_library(
    name = "testing",
    srcs = [
        "testing/fake_network.cc",
        "testing/old_server.cc",
    ],
    hdrs = [
        "testing/fake_network.h",
        "testing/journaled_server.h",
        "testing/old_server.h",
        "testing/scoped_grace_period.h",
    ],
    implementation_deps = [":wire"],
    visibility = ["//c10d:__pkg__"],
    deps = [
        ":grace_period",
        ":store",
        "//core/os",
        "//core/os:network",
        "//tests/harness:reserved_port",
    ],
)

# Times the TCP store on loopback.
tandem_benchmark(
    name = "store_benchmark",
    srcs = [
        "benchmark/method.h",
        "benchmark/store_benchmark.cc",
    ],
    deps = [
        ":store",
        "//core/os",
    ],
)
