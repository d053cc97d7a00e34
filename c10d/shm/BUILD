load("//tools/build:defs.bzl", "tandem_library", "tandem_test")

# The backend for ranks on one host.
tandem_library(
    name = "shm",
    srcs = ["shm.cc"],
    hdrs = ["shm.h"],
    implementation_deps = [
        ":protocol",
        "//allocator",
        "//allocator:host_backing",
        "//core",
        "//core/os",
        "@com_google_absl//absl/strings",
    ],
    visibility = ["//visibility:public"],
    deps = ["//c10d:backend"],
)

tandem_library(
    name = "protocol",
    srcs = [
        "channel.cc",
        "collectives.cc",
        "exchange.cc",
        "mesh.cc",
        "rings.cc",
    ],
    hdrs = [
        "channel.h",
        "collectives.h",
        "exchange.h",
        "mesh.h",
        "rings.h",
        "take.h",
    ],
    deps = [
        "//c10d:backend",
        "//c10d:mailroom",
        "//c10d:peers",
        "//core",
        "//core/kernels",
        "//core/os",
        "@com_google_absl//absl/container:inlined_vector",
        "@com_google_absl//absl/status",
        "@com_google_absl//absl/status:statusor",
        "@com_google_absl//absl/strings",
        "@com_google_absl//absl/types:span",
    ],
)

tandem_test(
    name = "protocol_test",
    srcs = ["protocol_test.cc"],
    deps = [
        ":protocol",
        "//core/os",
        "//tests/harness:matchers",
        "@com_google_googletest//:gtest_main",
    ],
)
