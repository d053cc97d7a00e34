load("//tools/build:defs.bzl", "tandem_benchmark", "tandem_library", "tandem_test")

tandem_library(
    name = "allocator",
    srcs = [
        "cache.cc",
        "caching_allocator.cc",
        "exporter.cc",
        "memory_resource.cc",
        "options.cc",
        "sharing.cc",
        "snapshot.cc",
        "stream_checker.cc",
        "trace.cc",
    ],
    hdrs = [
        "caching_allocator.h",
        "memory_resource.h",
        "options.h",
        "sharing.h",
        "snapshot.h",
        "stats.h",
        "trace.h",
    ],
    friends = ["//tests/fuzz:__pkg__"],
    implementation_deps = [
        ":host_backing",
        ":layers",
        "//core/os",
        "@com_google_absl//absl/strings",
        "@com_google_absl//absl/strings:str_format",
    ],
    private_hdrs = [
        "cache.h",
        "exporter.h",
        "sharing_protocol.h",
        "stream_checker.h",
    ],
    visibility = ["//visibility:public"],
    deps = [
        "//core",
        "@com_google_absl//absl/status",
        "@com_google_absl//absl/status:statusor",
        "@com_google_absl//absl/time",
    ],
)

tandem_library(
    name = "host_backing",
    srcs = ["host_backing.cc"],
    hdrs = ["host_backing.h"],
    visibility = ["//c10d:__subpackages__"],
    deps = [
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
        "paged_space.cc",
        "ranges.cc",
        "segmented_space.cc",
        "stream_order.cc",
    ],
    hdrs = [
        "arena.h",
        "page_table.h",
        "ranges.h",
        "space.h",
        "spin_lock.h",
        "stream_order.h",
    ],
    deps = [
        "//core",
        "//core/os",
        "@com_google_absl//absl/base:core_headers",
        "@com_google_absl//absl/cleanup",
        "@com_google_absl//absl/container:inlined_vector",
        "@com_google_absl//absl/functional:function_ref",
        "@com_google_absl//absl/status",
        "@com_google_absl//absl/status:statusor",
        "@com_google_absl//absl/strings:str_format",
        "@com_google_absl//absl/time",
    ],
)

tandem_test(
    name = "allocator_test",
    srcs = [
        "caching_allocator_test.cc",
        "insight_test.cc",
        "layers_test.cc",
        "test_units.h",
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
    srcs = [
        "allocator_benchmark.cc",
        "benchmark_method.h",
    ],
    deps = [":allocator"],
)
