load("//tools/build:defs.bzl", "tandem_library", "tandem_test")

# The backend for several ranks on each of several hosts: shm within a host, and Gloo between hosts.
tandem_library(
    name = "hybrid",
    srcs = [
        "hybrid.cc",
        "topology/hosts.cc",
        "topology/hosts.h",
    ],
    hdrs = ["hybrid.h"],
    implementation_deps = [
        "//c10d/gloo:network",
        "//core",
        "//core/kernels:partial_sums",
        "//core/os:limits",
    ],
    visibility = ["//visibility:public"],
    deps = [
        "//c10d:backend",
        "//c10d/shm",
    ],
)

# Tests the division of ranks by host, and runs the backend with threads as ranks.
tandem_test(
    name = "hybrid_test",
    srcs = [
        "hybrid_test.cc",
        "topology/hosts_test.cc",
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
