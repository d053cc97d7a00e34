load("//tools/build:defs.bzl", "tandem_library")

# GPUs as Devices. It links nothing of the toolkit, and loads the driver on first use.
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

# The kernel, as a string literal. Without fused multiplications it gives the host's bits.
genrule(
    name = "combine_ptx",
    srcs = [
        "combine.cu",
        "//core:combination.h",
        "@cuda//:nvcc",
    ],
    outs = ["combine.ptx.inc"],
    cmd = """
        nvcc=$$(readlink -f $(location @cuda//:nvcc))
        root=$$(dirname $$(dirname $(location //core:combination.h)))
        $$nvcc -std=c++20 -ptx -arch=compute_75 -fmad=false -I$$root $(location combine.cu) -o $@.ptx
        { echo 'R"ptx('; cat $@.ptx; echo ')ptx"'; } >$@
        rm $@.ptx
    """,
)
