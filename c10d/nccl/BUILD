load("//tools/build:defs.bzl", "tandem_library")

# The backend for GPUs. It needs only NCCL's header to build, and loads the library on first use.
tandem_library(
    name = "nccl",
    srcs = ["nccl.cc"],
    hdrs = ["nccl.h"],
    implementation_deps = [
        ":internals",
        "//allocator",
        "//c10d:peers",
        "//core",
        "//core/cuda",
        "//core/os:limits",
    ],
    visibility = ["//visibility:public"],
    deps = ["//c10d:backend"],
)

# The calls into NCCL and their watchdog, the agreement between ranks, and the order of launches on a GPU.
tandem_library(
    name = "internals",
    srcs = [
        "library/calls.cc",
        "library/communicator.cc",
        "library/integer_average.cc",
        "library/library.cc",
        "library/watchdog.cc",
        "ordering/agreement.cc",
    ],
    hdrs = [
        "library/calls.h",
        "library/communicator.h",
        "library/integer_average.h",
        "library/library.h",
        "library/watchdog.h",
        "ordering/agreement.h",
        "ordering/launch_order.h",
    ],
    linkopts = ["-ldl"],
    deps = [
        "//c10d:backend",
        "//c10d:peers",
        "//core",
        "//core:core_private",
        "//core/cuda",
        "//core/cuda:internals",
        "@com_google_absl//absl/functional:function_ref",
        "@com_google_absl//absl/status",
        "@com_google_absl//absl/status:statusor",
        "@com_google_absl//absl/strings",
        "@com_google_absl//absl/time",
        "@cuda//:nccl_headers",
    ],
)
