load("//tools/build:defs.bzl", "tandem_benchmark", "tandem_library", "tandem_test")

# The stream-aware caching allocator.
tandem_library(
    name = "allocator",
    srcs = [
        "cache/cache.cc",
        "cache/caching_allocator.cc",
        "cache/memory_resource.cc",
        "cache/options.cc",
        "sharing/exporter.cc",
        "sharing/importer.cc",
        "streams/stream_checker.cc",
        "trace/fill_segments.cc",
        "trace/snapshot.cc",
        "trace/trace.cc",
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
        "cache/cache.h",
        "sharing/exporter.h",
        "sharing/protocol.h",
        "streams/stream_checker.h",
        "trace/fill_segments.h",
    ],
    visibility = ["//visibility:public"],
    deps = [
        "//core",
        "@com_google_absl//absl/status",
        "@com_google_absl//absl/status:statusor",
        "@com_google_absl//absl/time",
    ],
)

# The backings in host memory. c10d uses them for memory that the ranks of one host share.
tandem_library(
    name = "host_backing",
    srcs = [
        "backing/host_backing.cc",
        "backing/on_demand_backing.cc",
    ],
    hdrs = [
        "backing/host_backing.h",
        "backing/on_demand_backing.h",
    ],
    implementation_deps = [":layers"],
    visibility = [
        "//c10d:__subpackages__",
        "//tests:__pkg__",
    ],
    deps = [
        "//core",
        "//core/os",
        "@com_google_absl//absl/status",
        "@com_google_absl//absl/status:statusor",
    ],
)

# The algorithms under the allocator: free ranges, committed pages and stream order. They have a
# target of their own so that the tests can include their headers.
tandem_library(
    name = "layers",
    srcs = [
        "address/page_table.cc",
        "address/paged_space.cc",
        "address/ranges.cc",
        "address/segmented_space.cc",
        "cache/arena.cc",
        "streams/stream_order.cc",
    ],
    hdrs = [
        "address/page_table.h",
        "address/ranges.h",
        "address/space.h",
        "address/spin_lock.h",
        "cache/arena.h",
        "cache/idle_ranges.h",
        "streams/stream_order.h",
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

# The unit tests. Those that run on every kind of device are in //tests/devices.
tandem_test(
    name = "allocator_test",
    srcs = [
        "address/page_table_test.cc",
        "address/ranges_test.cc",
        "backing/host_backing_test.cc",
        "cache/arena_test.cc",
        "cache/caching_allocator_test.cc",
        "cache/memory_resource_test.cc",
        "cache/pressure_test.cc",
        "streams/stream_order_test.cc",
        "testing/helpers.h",
        "trace/snapshot_test.cc",
        "trace/trace_test.cc",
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

# Times allocating and freeing on the CPU. `tools/compare allocator` runs it beside libtorch.
tandem_benchmark(
    name = "allocator_benchmark",
    srcs = [
        "benchmark/allocator_benchmark.cc",
        "benchmark/method.h",
    ],
    deps = [":allocator"],
)
