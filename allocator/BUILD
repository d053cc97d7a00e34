load("//tools/build:defs.bzl", "tandem_benchmark", "tandem_library", "tandem_test")

tandem_library(
    name = "allocator",
    srcs = [
        "caching_allocator.cc",
        "memory_resource.cc",
        "snapshot.cc",
        "trace.cc",
    ],
    hdrs = [
        "caching_allocator.h",
        "memory_resource.h",
        "snapshot.h",
        "stats.h",
        "trace.h",
    ],
    visibility = ["//visibility:public"],
    deps = [
        ":backing",
        ":host_backing",
        ":layers",
        "//core",
        "//core/os",
        "@com_google_absl//absl/status:statusor",
        "@com_google_absl//absl/strings",
        "@com_google_absl//absl/time",
    ],
)

tandem_library(
    name = "backing",
    hdrs = ["backing.h"],
    visibility = ["//visibility:public"],
    deps = ["@com_google_absl//absl/status"],
)

tandem_library(
    name = "host_backing",
    srcs = ["host_backing.cc"],
    hdrs = ["host_backing.h"],
    visibility = ["//c10d/shm:__pkg__"],
    deps = [
        ":backing",
        "//core",
        "//core/os",
        "@com_google_absl//absl/status",
        "@com_google_absl//absl/status:statusor",
    ],
)

tandem_library(
    name = "layers",
    srcs = [
        "arena.cc",
        "page_table.cc",
        "ranges.cc",
        "stream_order.cc",
    ],
    hdrs = [
        "arena.h",
        "page_table.h",
        "ranges.h",
        "stream_order.h",
    ],
    deps = [
        ":backing",
        "//core",
        "@com_google_absl//absl/container:inlined_vector",
        "@com_google_absl//absl/functional:function_ref",
        "@com_google_absl//absl/status",
        "@com_google_absl//absl/strings:str_format",
    ],
)

tandem_test(
    name = "allocator_test",
    srcs = [
        "caching_allocator_test.cc",
        "insight_test.cc",
        "layers_test.cc",
    ],
    deps = [
        ":allocator",
        ":host_backing",
        ":layers",
        "//core",
        "//core/os",
        "//tests/harness:matchers",
        "@com_google_googletest//:gtest_main",
    ],
)

tandem_benchmark(
    name = "allocator_benchmark",
    srcs = ["allocator_benchmark.cc"],
    deps = [":allocator"],
)
