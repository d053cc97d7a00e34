load("//tools/build:defs.bzl", "tandem_library", "tandem_test")

# The backend for GPUs. It needs only NCCL's header to build, and loads the library on first use.
tandem_library(
    name = "nccl",
    srcs = ["nccl.cc"],
    hdrs = ["nccl.h"],
    implementation_deps = [
        ":internals",
        "//allocator",
        "//c10d/net:connection",
        "//c10d/net:failure_detector",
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
        ":signature_exchange",
        "//c10d:backend",
        "//c10d/algorithms:topology",
        "//c10d/net:failure_detector",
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

# The notes that ranks exchange, and the comparison of signatures by them. It needs no GPU.
tandem_library(
    name = "signature_exchange",
    srcs = [
        "ordering/note.cc",
        "ordering/signature_exchange.cc",
    ],
    hdrs = [
        "ordering/note.h",
        "ordering/signature_exchange.h",
    ],
    deps = [
        "//c10d:backend",
        "//c10d/algorithms:topology",
        "//core",
        "@com_google_absl//absl/status",
    ],
)

# Runs every rank's exchange in one process.
tandem_test(
    name = "signature_exchange_test",
    srcs = ["ordering/signature_exchange_test.cc"],
    deps = [
        ":signature_exchange",
        "//c10d:backend",
        "//c10d/algorithms:topology",
        "@com_google_googletest//:gtest_main",
    ],
)
