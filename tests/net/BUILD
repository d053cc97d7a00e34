load("//tools/build:defs.bzl", "tandem_test")

# Tests the connection layer and every transport, with threads as ranks.
tandem_test(
    name = "net_test",
    srcs = [
        "connector_test.cc",
        "lost_host_test.cc",
        "send_backlog_test.cc",
        "thread_ranks.h",
        "transport_test.cc",
    ],
    deps = [
        "//c10d/gloo:transport",
        "//c10d/hybrid:ring_stream",
        "//c10d/net:connection",
        "//c10d/net:failure_detector",
        "//c10d/net:transport",
        "//c10d/store",
        "//c10d/ucx:transport",
        "//core/os",
        "//tests/harness:matchers",
        "//tools/simulate:simulator",
        "@com_google_googletest//:gtest_main",
    ],
)

# Groups of 18 processes and of 1,024 simulated ranks, which would take too long under a sanitizer.
tandem_test(
    name = "scale_test",
    srcs = [
        "distant_ranks_test.cc",
        "simulation_test.cc",
    ],
    env = {"UCX_TLS": "tcp"},
    tags = ["unsanitized"],
    deps = [
        "//tests/harness",
        "//tests/harness:simulated_hosts",
        "//tools/simulate:simulator",
    ],
)
