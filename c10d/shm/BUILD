load("//tools/build:defs.bzl", "tandem_library", "tandem_test")

# The backend for ranks on one host, which exchange data through shared memory.
tandem_library(
    name = "shm",
    srcs = ["shm.cc"],
    hdrs = ["shm.h"],
    implementation_deps = [
        ":protocol",
        "//allocator",
        "//allocator:host_backing",
        "//core",
        "//core/os",
        "@com_google_absl//absl/strings",
    ],
    visibility = ["//visibility:public"],
    deps = ["//c10d:backend"],
)

# The layout of the shared memory, and the algorithms that run on it.
tandem_library(
    name = "protocol",
    srcs = [
        "algorithms/collectives.cc",
        "algorithms/staged_collective.cc",
        "channel/channel.cc",
        "channel/mesh.cc",
        "channel/peer_pool.cc",
        "channel/rings.cc",
    ],
    hdrs = [
        "algorithms/collectives.h",
        "algorithms/staged_collective.h",
        "channel/cache_line.h",
        "channel/channel.h",
        "channel/mesh.h",
        "channel/peer_pool.h",
        "channel/rings.h",
    ],
    deps = [
        "//c10d:backend",
        "//c10d:message_matcher",
        "//c10d/net:connection",
        "//core",
        "//core/kernels",
        "//core/os",
        "@com_google_absl//absl/container:inlined_vector",
        "@com_google_absl//absl/status",
        "@com_google_absl//absl/status:statusor",
        "@com_google_absl//absl/strings",
        "@com_google_absl//absl/types:span",
    ],
)

# Runs the protocol with threads as ranks, so that ThreadSanitizer can check it.
tandem_test(
    name = "protocol_test",
    srcs = ["algorithms/protocol_test.cc"],
    deps = [
        ":protocol",
        "//core/os",
        "//tests/harness:matchers",
        "@com_google_googletest//:gtest_main",
    ],
)

# Runs a group of two threads with very many transfers pending.
tandem_test(
    name = "many_transfers_test",
    srcs = ["many_transfers_test.cc"],
    deps = [
        ":shm",
        "//c10d:process_group",
        "//c10d/store",
        "//tests/harness:matchers",
        "@com_google_googletest//:gtest_main",
    ],
)

# Counts the heap allocations and system calls of issuing an operation and waiting for it.
tandem_test(
    name = "fast_path_test",
    srcs = ["fast_path_test.cc"],
    tags = ["unsanitized"],
    deps = [
        ":shm",
        "//c10d:process_group",
        "//c10d/store",
        "//tests/harness:matchers",
        "@com_google_absl//absl/functional:function_ref",
        "@com_google_googletest//:gtest_main",
    ],
)
