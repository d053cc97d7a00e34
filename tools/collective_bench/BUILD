load("//tools/build:defs.bzl", "tandem_binary", "tandem_library")

tandem_binary(
    name = "collective_bench",
    srcs = ["main.cc"],
    visibility = ["//tests:__pkg__"],
    deps = [
        ":method",
        "//c10d",
        "//core",
        "//core:program",
        "@com_google_absl//absl/flags:flag",
        "@com_google_absl//absl/strings",
    ],
)

tandem_library(
    name = "method",
    hdrs = [
        "method.h",
        "round_trip_probe.h",
    ],
)
