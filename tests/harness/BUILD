load("//tools/build:defs.bzl", "tandem_library", "tandem_test_library")

# Starts ranks as real processes. It supplies the test's main().
tandem_library(
    name = "harness",
    testonly = True,
    srcs = [
        "main.cc",
        "process/failure_log.cc",
        "ranks.cc",
    ],
    hdrs = [
        "codec.h",
        "ranks.h",
    ],
    implementation_deps = [
        ":reserved_port",
        "//c10d:launcher_environment_private",
        "//core/os",
        "@com_google_absl//absl/flags:parse",
        "@com_google_absl//absl/strings",
    ],
    private_hdrs = ["process/failure_log.h"],
    visibility = ["//visibility:public"],
    deps = [
        ":matchers",
        "//c10d",
        "//core",
        "@tandem_googletest//:gtest",
    ],
)

# The harness, and a way to run whole programs from a test.
tandem_library(
    name = "command",
    testonly = True,
    srcs = ["process/command.cc"],
    hdrs = ["process/command.h"],
    visibility = ["//:internal"],
    deps = [
        ":harness",
        ":harness_private",
        "//core/os",
    ],
)

tandem_library(
    name = "matchers",
    testonly = True,
    hdrs = ["matchers.h"],
    visibility = ["//visibility:public"],
    deps = [
        "//core",
        "@com_google_absl//absl/status",
        "@com_google_absl//absl/status:statusor",
        "@tandem_googletest//:gtest",
    ],
)

tandem_library(
    name = "reserved_port",
    testonly = True,
    hdrs = ["process/reserved_port.h"],
    visibility = ["//:internal"],
    deps = ["//core/os"],
)

# The hybrid backend, with the ranks of one machine divided among simulated hosts.
tandem_library(
    name = "simulated_hosts",
    testonly = True,
    hdrs = ["hosts/simulated_hosts.h"],
    visibility = ["//:internal"],
    deps = ["//c10d/hybrid"],
)

# The DistributedTest fixture, which the macro tandem_distributed_test links.
tandem_test_library(
    name = "distributed",
    srcs = ["distributed.cc"],
    hdrs = ["distributed.h"],
    visibility = ["//visibility:public"],
    deps = [
        ":harness",
        ":matchers",
        "@com_google_absl//absl/strings",
    ],
)
