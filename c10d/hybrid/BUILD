load("//tools/build:defs.bzl", "tandem_library", "tandem_test")

# The backend for several ranks on each of several hosts: shared memory within a host, and TCP
# between hosts.
tandem_library(
    name = "hybrid",
    srcs = ["hybrid.cc"],
    hdrs = ["hybrid.h"],
    implementation_deps = [
        ":ring_stream",
        "//allocator",
        "//c10d/net:backend",
        "//c10d/net:transport",
        "//core",
    ],
    visibility = ["//visibility:public"],
    deps = [
        "//c10d:backend",
        "//c10d/shm",
    ],
)

# A byte stream through shared memory.
tandem_library(
    name = "ring_stream",
    srcs = [
        "ring/ring_stream.cc",
    ],
    hdrs = [
        "ring/ring_stream.h",
    ],
    visibility = ["//tests/net:__pkg__"],
    deps = [
        "//c10d/net:byte_ring",
        "//c10d/net:transport",
        "//core",
        "//core/os",
    ],
)

# Runs the backend on several layouts of hosts, with threads as ranks.
tandem_test(
    name = "hybrid_test",
    srcs = [
        "hybrid_test.cc",
    ],
    deps = [
        ":hybrid",
        "//c10d:process_group",
        "//c10d/store",
        "//tests/conformance:reference",
        "//tests/harness:matchers",
        "//tests/harness:simulated_hosts",
        "@com_google_googletest//:gtest_main",
    ],
)
