load("//tools/build:defs.bzl", "tandem_binary", "tandem_library", "tandem_test")

# Replays a trace of allocations on the caching allocator, and reports the memory that it needed.
tandem_binary(
    name = "replay",
    srcs = ["main.cc"],
    visibility = ["//visibility:public"],
    deps = [
        ":parts",
        "//core",
        "//core:program",
        "@com_google_absl//absl/flags:flag",
        "@com_google_absl//absl/strings",
    ],
)

# Reads, replays and plots traces, for the program and its test.
tandem_library(
    name = "parts",
    srcs = [
        "csv.cc",
        "plot.cc",
        "replay.cc",
        "trace_reader.cc",
    ],
    hdrs = [
        "csv.h",
        "plot.h",
        "replay.h",
        "trace_reader.h",
    ],
    deps = [
        "//allocator",
        "//core",
        "@com_google_absl//absl/container:flat_hash_map",
        "@com_google_absl//absl/status",
        "@com_google_absl//absl/status:statusor",
        "@com_google_absl//absl/strings",
        "@com_google_absl//absl/strings:str_format",
        "@com_google_absl//absl/types:span",
        "@nlohmann_json//:json",
    ],
)

# Tests the library and the program, with the sample traces in traces/.
tandem_test(
    name = "replay_test",
    srcs = ["replay_test.cc"],
    data = [":replay"] + glob(["traces/*.csv"]),
    deps = [
        ":parts",
        "//allocator",
        "//tests/harness:command",
    ],
)

# Converts snapshots in PyTorch's format, and replays the result.
# buildifier: disable=native-sh-test
sh_test(
    name = "snapshot_to_csv_test",
    size = "small",
    srcs = ["snapshot_to_csv_test.py"],
    data = [
        "snapshot_to_csv.py",
        ":replay",
    ],
)
