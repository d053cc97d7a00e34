load("//tools/build:defs.bzl", "tandem_library", "tandem_test")

# Futures, devices, storage and tensors. Every component needs it.
tandem_library(
    name = "core",
    srcs = [
        "async/executor.cc",
        "async/future.cc",
        "async/future_state.cc",
        "async/user_code.cc",
        "device/device.cc",
        "device/host_streams.cc",
        "errors/status.cc",
        "tensor/storage.cc",
        "tensor/tensor.cc",
        "threading/deadline.cc",
        "threading/futex.cc",
        "threading/thread.cc",
    ],
    hdrs = [
        "backing.h",
        "deadline.h",
        "device.h",
        "device_memory.h",
        "dtype.h",
        "executor.h",
        "futex.h",
        "future.h",
        "future_state.h",
        "promise.h",
        "reduce_op.h",
        "ref.h",
        "status.h",
        "storage.h",
        "tensor.h",
    ],
    friends = ["//:internal"],
    implementation_deps = [
        "@com_google_absl//absl/cleanup",
        "@com_google_absl//absl/strings:cord",
    ],
    linkopts = ["-pthread"],
    private_hdrs = [
        "device/combination.h",
        "errors/exit_code.h",
        "threading/mutex.h",
        "tensor/rows.h",
        "threading/thread.h",
        "async/user_code.h",
    ],
    visibility = ["//visibility:public"],
    deps = [
        "@com_google_absl//absl/base:core_headers",
        "@com_google_absl//absl/container:inlined_vector",
        "@com_google_absl//absl/functional:any_invocable",
        "@com_google_absl//absl/functional:function_ref",
        "@com_google_absl//absl/status",
        "@com_google_absl//absl/status:statusor",
        "@com_google_absl//absl/strings",
        "@com_google_absl//absl/strings:str_format",
        "@com_google_absl//absl/time",
        "@com_google_absl//absl/types:span",
    ],
)

# What the CUDA kernel and its double share with the rest. They link nothing.
exports_files(
    ["device/combination.h"],
    visibility = ["//core/cuda:__pkg__"],
)

tandem_library(
    name = "elements",
    hdrs = [
        "device/combination.h",
        "dtype.h",
    ],
    visibility = ["//:internal"],
)

# Tensors to and from other libraries.
tandem_library(
    name = "dlpack",
    srcs = ["tensor/dlpack.cc"],
    hdrs = ["dlpack.h"],
    visibility = ["//visibility:public"],
    deps = [
        ":core",
        "@com_google_absl//absl/status:statusor",
        "@dlpack",
    ],
)

# Flags, --help and exit codes for command-line programs.
tandem_library(
    name = "program",
    srcs = ["program/program.cc"],
    hdrs = ["program.h"],
    implementation_deps = [
        ":core",
        "//core/os",
        "@com_google_absl//absl/flags:commandlineflag",
        "@com_google_absl//absl/flags:parse",
        "@com_google_absl//absl/flags:reflection",
        "@com_google_absl//absl/flags:usage",
        "@com_google_absl//absl/strings",
    ],
    visibility = ["//visibility:public"],
    deps = [
        "@com_google_absl//absl/functional:function_ref",
        "@com_google_absl//absl/status",
    ],
)

tandem_test(
    name = "core_test",
    srcs = [
        "async/future_test.cc",
        "tensor/dlpack_test.cc",
        "tensor/tensor_test.cc",
    ],
    deps = [
        ":core",
        ":dlpack",
        "//tests/harness:matchers",
        "@com_google_googletest//:gtest_main",
    ],
)
