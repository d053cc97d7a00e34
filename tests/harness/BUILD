load("//tools/build:defs.bzl", "tandem_library")

# Starts ranks and programs as real processes. It supplies the test's main().
tandem_library(
    name = "harness",
    testonly = True,
    srcs = [
        "command.cc",
        "failure_log.cc",
        "main.cc",
        "ranks.cc",
    ],
    hdrs = [
        "codec.h",
        "command.h",
        "failure_log.h",
        "ranks.h",
    ],
    visibility = ["//:internal"],
    deps = [
        ":matchers",
        ":reserved_port",
        "//c10d",
        "//core",
        "//core/os",
        "@com_google_absl//absl/flags:parse",
        "@com_google_absl//absl/status",
        "@com_google_absl//absl/status:statusor",
        "@com_google_absl//absl/strings",
        "@com_google_absl//absl/strings:str_format",
        "@com_google_googletest//:gtest",
    ],
)

tandem_library(
    name = "matchers",
    testonly = True,
    hdrs = ["matchers.h"],
    visibility = ["//:internal"],
    deps = [
        "//core",
        "@com_google_absl//absl/status",
        "@com_google_absl//absl/status:statusor",
        "@com_google_googletest//:gtest",
    ],
)

tandem_library(
    name = "reserved_port",
    testonly = True,
    hdrs = ["reserved_port.h"],
    visibility = ["//:internal"],
    deps = ["//core/os"],
)
