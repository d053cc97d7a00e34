load("//tools/build:defs.bzl", "tandem_library")

# Backward passes through RPCs, and an optimizer for parameters on other workers.
tandem_library(
    name = "distributed",
    srcs = glob(["*.cc"]),
    hdrs = glob(["*.h"]),
    visibility = ["//visibility:public"],
    deps = [
        "//autograd:variable",
        "//autograd/engine",
        "//c10d:backend",
        "//c10d/rpc",
        "//core",
        "@com_google_absl//absl/container:flat_hash_map",
        "@com_google_absl//absl/container:flat_hash_set",
        "@com_google_absl//absl/functional:function_ref",
        "@com_google_absl//absl/status",
        "@com_google_absl//absl/status:statusor",
        "@com_google_absl//absl/time",
        "@com_google_absl//absl/types:span",
    ],
)
