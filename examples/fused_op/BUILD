load("//tools/build:defs.bzl", "tandem_library")

# A user's own fused operation. //autograd:nn_test checks it, and //autograd:layers_benchmark times it.
tandem_library(
    name = "fused_op",
    srcs = ["swiglu.cc"],
    hdrs = ["swiglu.h"],
    # Instruction sets older than AVX2 take the portable code.
    copts = ["-DHWY_DISABLED_TARGETS='(HWY_SSSE3|HWY_SSE4)'"],
    textual_hdrs = ["swiglu.cc"],
    visibility = ["//autograd:__pkg__"],
    deps = [
        "//autograd:variable",
        "//core",
        "//core/kernels:vectors",
        "@com_google_highway//:hwy",
    ],
)
