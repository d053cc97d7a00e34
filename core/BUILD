load("//tools/build:defs.bzl", "tandem_library", "tandem_test")

# Futures, executors, devices, storage and tensors. Every other component depends on this target.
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
        "fork/fork.cc",
        "fork/shared_resources.cc",
        "tensor/overlap.cc",
        "tensor/storage.cc",
        "tensor/tensor.cc",
        "threading/deadline.cc",
        "threading/exit_delay.cc",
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
        "fork_stamp.h",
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
        "//core/os:limits",
        "@com_google_absl//absl/cleanup",
        "@com_google_absl//absl/strings:cord",
    ],
    linkopts = ["-pthread"],
    private_hdrs = [
        "async/user_code.h",
        "device/combine_kernel.h",
        "errors/exit_code.h",
        "fork/fork.h",
        "fork/shared_resources.h",
        "tensor/overlap.h",
        "tensor/rows.h",
        "threading/exit_delay.h",
        "threading/mutex.h",
        "threading/thread.h",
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

# The source that nvcc includes when //core/cuda compiles the GPU kernel.
exports_files(
    ["device/combine_kernel.h"],
    visibility = ["//core/cuda:__pkg__"],
)

# The element types and the body of the GPU kernel, for the CUDA double, which does not link :core.
tandem_library(
    name = "elements",
    hdrs = [
        "device/combine_kernel.h",
        "dtype.h",
    ],
    visibility = ["//:internal"],
)

# Exchanges tensors with other libraries through DLPack.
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

# Reads and writes tensors in Hugging Face's safetensors format.
tandem_library(
    name = "safetensors",
    srcs = [
        "safetensors/header.cc",
        "safetensors/safetensors.cc",
    ],
    hdrs = ["safetensors.h"],
    implementation_deps = [
        "//core/kernels",
        "//core/os",
        "//core/os:files",
        "@com_google_absl//absl/strings",
        "@nlohmann_json//:json",
    ],
    private_hdrs = ["safetensors/header.h"],
    visibility = ["//visibility:public"],
    deps = [
        ":core",
        "@com_google_absl//absl/status",
        "@com_google_absl//absl/status:statusor",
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

# Unit tests of futures, thread pools, host streams, tensors, DLPack and safetensors.
tandem_test(
    name = "core_test",
    srcs = [
        "async/future_test.cc",
        "safetensors/safetensors_test.cc",
        "tensor/dlpack_test.cc",
        "tensor/overlap_test.cc",
        "tensor/tensor_test.cc",
    ],
    deps = [
        ":core",
        ":core_private",
        ":dlpack",
        ":safetensors",
        "//tests/harness:matchers",
        "@com_google_googletest//:gtest_main",
    ],
)
