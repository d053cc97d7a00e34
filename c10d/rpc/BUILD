load("//tools/build:defs.bzl", "tandem_benchmark", "tandem_library", "tandem_test")

# Remote procedure calls: agents that call C++ functions on other processes.
tandem_library(
    name = "rpc",
    srcs = [
        "agent/agent.cc",
        "agent/agent_impl.cc",
        "agent/calling.cc",
        "agent/flow_control.cc",
        "agent/handler_pool.cc",
        "agent/membership.cc",
        "agent/reference_counter.cc",
        "agent/serving.cc",
        "agent/shutdown.cc",
        "transport/link.cc",
        "transport/link_stream.cc",
        "transport/network.cc",
        "transport/roster.cc",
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
        "//c10d:rendezvous",
        "//c10d/algorithms:topology",
        "//c10d/net:byte_ring",
        "//c10d/net:connection",
        "//core/os",
        "//core/os:keepalive",
        "@com_google_absl//absl/cleanup",
        "@com_google_absl//absl/container:flat_hash_map",
        "@com_google_absl//absl/status:statusor",
        "@com_google_absl//absl/strings",
    ],
    private_hdrs = [
        "agent/agent_impl.h",
        "agent/flow_control.h",
        "agent/handler_pool.h",
        "agent/membership.h",
        "agent/reference_counter.h",
        "transport/link.h",
        "transport/link_stream.h",
        "transport/network.h",
        "transport/roster.h",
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

# Serialisation and framing: all the code that parses a peer's bytes. It is a target of its own
# so that the fuzzer needs nothing else.
tandem_library(
    name = "wire",
    srcs = [
        "wire/frame.cc",
        "wire/message.cc",
        "wire/tally.cc",
    ],
    hdrs = [
        "codec.h",
        "message.h",
    ],
    friends = ["//tests/fuzz:__pkg__"],
    implementation_deps = ["@com_google_absl//absl/types:span"],
    private_hdrs = [
        "wire/frame.h",
        "wire/tally.h",
    ],
    visibility = ["//tests/fuzz:__pkg__"],
    deps = [
        "//core",
        "@com_google_absl//absl/status",
        "@com_google_absl//absl/status:statusor",
    ],
)

tandem_test(
    name = "link_stream_test",
    srcs = ["transport/link_stream_test.cc"],
    deps = [
        ":rpc",
        ":rpc_private",
        "//tests/harness:matchers",
        "@com_google_googletest//:gtest_main",
    ],
)

# Times calls between two agents in one process.
tandem_benchmark(
    name = "call_benchmark",
    srcs = ["benchmark/call_benchmark.cc"],
    deps = [
        ":rpc",
        "//c10d/store",
    ],
)
