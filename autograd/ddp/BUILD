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
    implementation_deps = [
        "//autograd:variable_private",
        "//core",
        "//core:core_private",
        "@com_google_absl//absl/status",
    ],
    visibility = ["//visibility:public"],
    deps = [
        ":reducer",
        "//autograd:variable",
        "//c10d:process_group",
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
        "hooks.h",
        "reducer.h",
    ],
    implementation_deps = [
        "//autograd:place",
        "//core:core_private",
        "//core/kernels",
        "@com_google_absl//absl/functional:function_ref",
    ],
    private_hdrs = [
        "bookkeeping.h",
        "layout.h",
        "trail.h",
    ],
    visibility = ["//visibility:public"],
    deps = [
        "//c10d:process_group",
        "//core",
        "@com_google_absl//absl/status",
        "@com_google_absl//absl/status:statusor",
        "@com_google_absl//absl/types:span",
    ],
)
