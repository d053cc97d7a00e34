load("//tools/build:defs.bzl", "tandem_library")

# GPUs as Devices. This links no library of the CUDA toolkit, and loads the driver on first use.
tandem_library(
    name = "cuda",
    srcs = ["cuda.cc"],
    hdrs = ["cuda.h"],
    implementation_deps = [":internals"],
    visibility = ["//visibility:public"],
    deps = [
        "//core",
        "@com_google_absl//absl/status:statusor",
    ],
)

# The implementation of :cuda: the driver, contexts, memory, streams and events.
tandem_library(
    name = "internals",
    srcs = [
        "driver/context.cc",
        "driver/driver.cc",
        "memory/address_range.cc",
        "memory/memory.cc",
        "stream/event_state.cc",
        "stream/poller.cc",
        "stream/stream.cc",
    ],
    hdrs = [
        "driver/context.h",
        "driver/driver.h",
        "memory/address_range.h",
        "memory/memory.h",
        "stream/event_state.h",
        "stream/poller.h",
        "stream/stream.h",
    ],
    linkopts = ["-ldl"],
    textual_hdrs = ["combine.ptx.inc"],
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

# Compiles the GPU kernel to PTX, and wraps that as a C++ string literal. Fused multiply-adds are
# off so that the kernel rounds as the host's code does.
genrule(
    name = "combine_ptx",
    srcs = [
        "stream/combine.cu",
        "//core:device/combine_kernel.h",
        "@cuda//:nvcc",
    ],
    outs = ["combine.ptx.inc"],
    cmd = """
        nvcc=$$(readlink -f $(location @cuda//:nvcc))
        root=$$(dirname $$(dirname $$(dirname $(location //core:device/combine_kernel.h))))
        $$nvcc -std=c++20 -ptx -arch=compute_75 -fmad=false -I$$root $(location stream/combine.cu) -o $@.ptx
        { echo 'R"ptx('; cat $@.ptx; echo ')ptx"'; } >$@
        rm $@.ptx
    """,
)
