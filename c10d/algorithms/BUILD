load("//tools/build:defs.bzl", "tandem_library", "tandem_test")

package(default_visibility = ["//:internal"])

# The collective algorithms of the network backends, as functions that return lists of steps.
tandem_library(
    name = "algorithms",
    srcs = [
        "chunks.cc",
        "plan_builder.cc",
        "planner.cc",
        "shares.cc",
        "whole_tensor.cc",
    ],
    hdrs = [
        "chunks.h",
        "plan.h",
        "plan_builder.h",
        "planner.h",
        "shares.h",
        "whole_tensor.h",
    ],
    deps = [
        ":topology",
        "//c10d:backend",
        "//core/kernels:partial_reduction",
        "//core/os",
        "@com_google_absl//absl/container:inlined_vector",
        "@com_google_absl//absl/types:span",
    ],
)

# The tree of ranks that the algorithms follow.
tandem_library(
    name = "topology",
    srcs = [
        "topology.cc",
    ],
    hdrs = [
        "topology.h",
    ],
    deps = [
        "@com_google_absl//absl/types:span",
    ],
)

# Runs every rank's plan in one process, on the simulator's network.
tandem_test(
    name = "algorithms_test",
    srcs = ["algorithms_test.cc"],
    tags = ["single-threaded"],
    deps = [
        ":algorithms",
        ":topology",
        "//tests/harness:matchers",
        "//tools/simulate:simulator",
        "@com_google_googletest//:gtest_main",
    ],
)
