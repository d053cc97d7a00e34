load("//tools/build:defs.bzl", "tandem_binary", "tandem_library")

tandem_binary(
    name = "collective_bench",
    srcs = ["main.cc"],
    visibility = ["//tests:__subpackages__"],
    deps = [
        ":bench",
        "//c10d",
        "@com_google_absl//absl/flags:flag",
    ],
)

tandem_binary(
    name = "nccl_bench",
    srcs = ["nccl_main.cc"],
    visibility = ["//tests:__subpackages__"],
    deps = [
        ":bench",
        "//c10d/nccl",
        "//core",
        "@com_google_absl//absl/flags:flag",
        "@com_google_absl//absl/strings",
    ],
)

tandem_library(
    name = "bench",
    srcs = [
        "bench.cc",
        "group_subject.cc",
    ],
    hdrs = [
        "bench.h",
        "group_subject.h",
    ],
    deps = [
        ":method",
        "//c10d:launch",
        "//c10d:process_group",
        "//core",
        "//core:program",
        "@com_google_absl//absl/flags:flag",
        "@com_google_absl//absl/status:statusor",
        "@com_google_absl//absl/strings",
    ],
)

tandem_library(
    name = "method",
    hdrs = [
        "method.h",
        "round_trip_probe.h",
    ],
    visibility = ["//tools/peers:__pkg__"],
)
