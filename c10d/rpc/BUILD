load("//tools/build:defs.bzl", "tandem_benchmark", "tandem_library")

# Calls of C++ functions on other processes.
tandem_library(
    name = "rpc",
    srcs = [
        "agent.cc",
        "calling.cc",
        "handler_pool.cc",
        "link.cc",
        "mesh.cc",
        "network.cc",
        "references.cc",
        "serving.cc",
        "shutdown.cc",
        "switchboard.cc",
    ],
    hdrs = [
        "agent.h",
        "client.h",
        "router.h",
    ],
    implementation_deps = [
        ":wire_private",
        "//allocator",
        "//allocator:host_backing",
        "//c10d:peers",
        "//c10d:rendezvous",
        "//core/os",
        "@com_google_absl//absl/container:flat_hash_map",
        "@com_google_absl//absl/status:statusor",
        "@com_google_absl//absl/strings",
    ],
    private_hdrs = [
        "handler_pool.h",
        "link.h",
        "mesh.h",
        "network.h",
        "references.h",
        "switchboard.h",
    ],
    visibility = ["//visibility:public"],
    deps = [
        ":wire",
        "//c10d:backend",
        "//c10d/store",
        "//core",
        "@com_google_absl//absl/functional:any_invocable",
        "@com_google_absl//absl/functional:function_ref",
        "@com_google_absl//absl/time",
    ],
)

# All that parses a peer's bytes.
tandem_library(
    name = "wire",
    srcs = [
        "frame.cc",
        "message.cc",
    ],
    hdrs = [
        "codec.h",
        "message.h",
    ],
    friends = ["//tests/fuzz:__pkg__"],
    implementation_deps = ["@com_google_absl//absl/types:span"],
    private_hdrs = ["frame.h"],
    visibility = ["//tests/fuzz:__pkg__"],
    deps = [
        "//core",
        "@com_google_absl//absl/status",
        "@com_google_absl//absl/status:statusor",
    ],
)

tandem_benchmark(
    name = "call_benchmark",
    srcs = ["call_benchmark.cc"],
    deps = [
        ":rpc",
        "//c10d/store",
    ],
)
