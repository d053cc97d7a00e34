load("//tools/build:defs.bzl", "tandem_library")

# Backward passes through RPCs, and an optimizer for parameters on other workers.
tandem_library(
    name = "distributed",
    srcs = [
        "context/context.cc",
        "context/context_state.cc",
        "context/registry.cc",
        "context/watchdog.cc",
        "optimizer/optimizer.cc",
        "pass/backward.cc",
        "pass/receive_node.cc",
        "pass/worker_pass.cc",
        "wire/codec.cc",
    ],
    hdrs = [
        "context.h",
        "optimizer.h",
    ],
    friends = ["//tests/rpc:__pkg__"],
    implementation_deps = [
        "//autograd:variable_private",
        "//autograd/engine",
        "//c10d:backend",
        "//core",
        "//core:core_private",
        "@com_google_absl//absl/cleanup",
        "@com_google_absl//absl/container:flat_hash_map",
        "@com_google_absl//absl/container:flat_hash_set",
        "@com_google_absl//absl/status",
        "@com_google_absl//absl/strings",
    ],
    private_hdrs = [
        "context/context_state.h",
        "context/registry.h",
        "context/watchdog.h",
        "optimizer/handlers.h",
        "pass/receive_node.h",
        "pass/worker_pass.h",
        "wire/protocol.h",
    ],
    visibility = ["//visibility:public"],
    deps = [
        "//autograd:variable",
        "//c10d/rpc",
        "@com_google_absl//absl/status:statusor",
        "@com_google_absl//absl/time",
        "@com_google_absl//absl/types:span",
    ],
)
