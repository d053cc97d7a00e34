load("//tools/build:defs.bzl", "tandem_binary", "tandem_library")

# Checks and times collectives on the CPU backends.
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

# Checks and times collectives on GPUs, with NCCL.
tandem_binary(
    name = "nccl_bench",
    srcs = ["nccl_main.cc"],
    visibility = ["//tests:__subpackages__"],
    deps = [
        ":bench",
        "//c10d/nccl",
        "//core",
        "//core/cuda",
        "@com_google_absl//absl/flags:flag",
        "@com_google_absl//absl/status:statusor",
        "@com_google_absl//absl/strings",
    ],
)

# Everything in those two programs but the choice of backend.
tandem_library(
    name = "bench",
    srcs = [
        "bench.cc",
        "process_group_collective.cc",
    ],
    hdrs = [
        "bench.h",
        "process_group_collective.h",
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

# The timing loop, which the programs of //tools/peers share. It depends on no part of Tandem.
tandem_library(
    name = "method",
    hdrs = [
        "round_trip_probe.h",
        "timing_loop.h",
    ],
    visibility = ["//tools/peers:__pkg__"],
)
