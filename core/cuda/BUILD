load("//tools/build:defs.bzl", "tandem_library")

# GPUs as Devices. It builds from the toolkit's headers alone, and loads the driver on first use.
tandem_library(
    name = "cuda",
    srcs = ["cuda.cc"],
    hdrs = ["cuda.h"],
    visibility = ["//visibility:public"],
    deps = [
        ":internals",
        "//core",
        "@com_google_absl//absl/status:statusor",
    ],
)

tandem_library(
    name = "internals",
    srcs = [
        "address_range.cc",
        "context.cc",
        "driver.cc",
        "marker.cc",
        "memory.cc",
        "poller.cc",
        "stream.cc",
    ],
    hdrs = [
        "address_range.h",
        "context.h",
        "driver.h",
        "marker.h",
        "memory.h",
        "poller.h",
        "stream.h",
    ],
    linkopts = ["-ldl"],
    visibility = ["//:internal"],
    deps = [
        "//core",
        "//core/os",
        "@com_google_absl//absl/functional:function_ref",
        "@com_google_absl//absl/status",
        "@com_google_absl//absl/status:statusor",
        "@com_google_absl//absl/time",
        "@cuda//:headers",
    ],
)
