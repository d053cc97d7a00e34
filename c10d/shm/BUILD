load("//tools/build:defs.bzl", "tandem_library", "tandem_test")

# The backend for ranks on one host, which exchange data through shared memory.
tandem_library(
    name = "shm",
    srcs = ["shm.cc"],
    hdrs = ["shm.h"],
    implementation_deps = [
        ":mesh",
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

PROTOCOL_SRCS = [
    "algorithms/chunked_allreduce.cc",
    "algorithms/direct_collective.cc",
    "channel/cache_line.cc",
    "channel/channel.cc",
    "channel/rings.cc",
    "channel/step_barrier.cc",
]

PROTOCOL_HDRS = [
    "algorithms/chunked_allreduce.h",
    "algorithms/direct_collective.h",
    "channel/cache_line.h",
    "channel/channel.h",
    "channel/pools.h",
    "channel/rings.h",
    "channel/step_barrier.h",
]

PROTOCOL_DEPS = [
    "//c10d:backend",
    "//c10d:message_matcher",
    "//core",
    "//core/kernels",
    "//core/os",
    "@com_google_absl//absl/container:inlined_vector",
    "@com_google_absl//absl/status",
    "@com_google_absl//absl/status:statusor",
    "@com_google_absl//absl/time",
    "@com_google_absl//absl/types:span",
    "@com_google_highway//:hwy",
]

# The layout of the shared memory, and the algorithms that run on it.
tandem_library(
    name = "protocol",
    srcs = PROTOCOL_SRCS,
    hdrs = PROTOCOL_HDRS,
    textual_hdrs = ["channel/cache_line.cc"],
    deps = PROTOCOL_DEPS,
)

# The same code, compiled to report its memory accesses: see testing/access_hooks.h. The sanitizer
# that is meant for the Linux kernel has no run-time library, and only inserts the calls.
tandem_library(
    name = "traced_protocol",
    testonly = True,
    srcs = PROTOCOL_SRCS,
    hdrs = PROTOCOL_HDRS,
    copts = [
        "-O0",
        "-U_FORTIFY_SOURCE",
        "-fsanitize=kernel-address",
    ],
    linkopts = ["-Wl,--wrap=memcpy,--wrap=memmove"],
    textual_hdrs = ["channel/cache_line.cc"],
    deps = PROTOCOL_DEPS,
)

# The sockets between the ranks, and the mappings of their memory.
tandem_library(
    name = "mesh",
    srcs = [
        "channel/mesh.cc",
        "channel/peer_pool.cc",
    ],
    hdrs = [
        "channel/mesh.h",
        "channel/peer_pool.h",
    ],
    deps = [
        "//c10d:backend",
        "//c10d/net:connection",
        "//core",
        "//core/os",
        "@com_google_absl//absl/status",
        "@com_google_absl//absl/status:statusor",
        "@com_google_absl//absl/types:span",
    ],
)

# Runs the protocol with threads as ranks, so that ThreadSanitizer can check it.
tandem_test(
    name = "protocol_test",
    srcs = ["algorithms/protocol_test.cc"],
    deps = [
        ":protocol",
        ":test_helpers",
        "//tests/harness:matchers",
        "@com_google_googletest//:gtest_main",
    ],
)

# Counts what each rank reads from the others, in groups of up to 64 ranks.
tandem_test(
    name = "traffic_test",
    srcs = [
        "algorithms/traffic_test.cc",
        "testing/access_hooks.cc",
    ],
    tags = ["unsanitized"],
    deps = [
        ":test_helpers",
        ":traced_protocol",
        "//tests/harness:matchers",
        "@com_google_googletest//:gtest_main",
    ],
)

# Headers only. A test that includes them also depends on one of the two builds of the protocol.
tandem_library(
    name = "test_helpers",
    testonly = True,
    hdrs = [
        "testing/access_hooks.h",
        "testing/test_group.h",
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
