load("//tools/build:defs.bzl", "tandem_benchmark", "tandem_binary")

# A TCP store in a process of its own, which outlives any of the ranks that use it.
tandem_binary(
    name = "store_server",
    srcs = ["main.cc"],
    visibility = ["//visibility:public"],
    deps = [
        "//c10d/store",
        "//core",
        "//core:program",
        "//core/os",
        "@com_google_absl//absl/flags:flag",
    ],
)

# Measures how the store server scales to thousands of ranks.
tandem_benchmark(
    name = "rendezvous_benchmark",
    srcs = ["rendezvous_benchmark.cc"],
    data = [":store_server"],
    test_filter = "/1000/",
    deps = [
        "//c10d:process_group",
        "//c10d/store",
        "//core",
        "//core/os",
    ],
)
