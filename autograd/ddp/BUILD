load("//tools/build:defs.bzl", "tandem_library")

# Data-parallel training, and collectives on Variables.
tandem_library(
    name = "ddp",
    srcs = [
        "collectives.cc",
        "data_parallel.cc",
    ],
    hdrs = [
        "collectives.h",
        "data_parallel.h",
    ],
    visibility = ["//visibility:public"],
    deps = [
        ":reducer",
        "//autograd:variable",
        "//c10d:process_group",
        "//core",
        "@com_google_absl//absl/status",
        "@com_google_absl//absl/status:statusor",
        "@com_google_absl//absl/types:span",
    ],
)

# For gradients from anywhere. It needs neither the engine nor Variables.
tandem_library(
    name = "reducer",
    srcs = [
        "bookkeeping.cc",
        "hooks.cc",
        "layout.cc",
        "reducer.cc",
    ],
    hdrs = [
        "bookkeeping.h",
        "hooks.h",
        "layout.h",
        "reducer.h",
        "trail.h",
    ],
    visibility = ["//visibility:public"],
    deps = [
        "//autograd:place",
        "//c10d:process_group",
        "//core",
        "//core/kernels",
        "@com_google_absl//absl/functional:function_ref",
        "@com_google_absl//absl/status",
        "@com_google_absl//absl/status:statusor",
        "@com_google_absl//absl/types:span",
    ],
)
