load("//tools/build:defs.bzl", "tandem_benchmark", "tandem_library", "tandem_test")

# The Store interface and its implementations, with the server of the TCP store.
tandem_library(
    name = "store",
    srcs = [
        "file_store.cc",
        "memory_store.cc",
        "prefix_store.cc",
        "tcp_store.cc",
        "tcp_store_server.cc",
        "wire_store.cc",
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
        ":wire",
        "//core",
        "//core/os",
        "@asio//:asio_no_openssl",
        "@com_google_absl//absl/strings",
    ],
    visibility = ["//visibility:public"],
    deps = [
        "@com_google_absl//absl/status",
        "@com_google_absl//absl/status:statusor",
        "@com_google_absl//absl/time",
        "@com_google_absl//absl/types:span",
    ],
)

tandem_library(
    name = "wire",
    srcs = [
        "connection.cc",
        "connection_pool.cc",
        "journal.cc",
        "key_table.cc",
        "local_table.cc",
        "protocol.cc",
    ],
    hdrs = [
        "connection.h",
        "connection_pool.h",
        "journal.h",
        "key_table.h",
        "local_table.h",
        "protocol.h",
    ],
    visibility = ["//tests/fuzz:__pkg__"],
    deps = [
        "//core",
        "//core/os",
        "@com_google_absl//absl/cleanup",
        "@com_google_absl//absl/container:flat_hash_map",
        "@com_google_absl//absl/container:flat_hash_set",
        "@com_google_absl//absl/functional:function_ref",
        "@com_google_absl//absl/hash",
        "@com_google_absl//absl/status",
        "@com_google_absl//absl/status:statusor",
        "@com_google_absl//absl/strings",
        "@com_google_absl//absl/time",
        "@com_google_absl//absl/types:span",
    ],
)

tandem_test(
    name = "store_test",
    srcs = [
        "file_store_test.cc",
        "store_test.cc",
        "tcp_store_test.cc",
        "wire_test.cc",
    ],
    data = ["testdata/version_1.store"],
    deps = [
        ":store",
        "//core",
        "//core/os",
        "//tests/harness:matchers",
        "//tests/harness:reserved_port",
        "@com_google_googletest//:gtest_main",
    ],
)

tandem_benchmark(
    name = "store_benchmark",
    srcs = [
        "benchmark_method.h",
        "store_benchmark.cc",
    ],
    deps = [":store"],
)
