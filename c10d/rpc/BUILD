load("//tools/build:defs.bzl", "tandem_library")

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
        "handler_pool.h",
        "link.h",
        "mesh.h",
        "network.h",
        "references.h",
        "router.h",
        "switchboard.h",
    ],
    visibility = ["//visibility:public"],
    deps = [
        ":wire",
        "//allocator",
        "//allocator:host_backing",
        "//c10d:backend",
        "//c10d:peers",
        "//c10d:rendezvous",
        "//c10d/store",
        "//core",
        "//core/os",
        "@com_google_absl//absl/container:flat_hash_map",
        "@com_google_absl//absl/functional:any_invocable",
        "@com_google_absl//absl/functional:function_ref",
        "@com_google_absl//absl/status:statusor",
        "@com_google_absl//absl/strings",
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
        "frame.h",
        "message.h",
    ],
    visibility = ["//tests/fuzz:__pkg__"],
    deps = [
        "//core",
        "@com_google_absl//absl/status",
        "@com_google_absl//absl/status:statusor",
        "@com_google_absl//absl/types:span",
    ],
)
