load("//tools/build:defs.bzl", "tandem_fuzzer")

# There is one fuzzer for each kind of message that Tandem reads from a socket, and one each for
# the store's journal and safetensors files. tools/fuzz runs them.

tandem_fuzzer(
    name = "store_request",
    deps = ["//c10d/store:wire"],
)

tandem_fuzzer(
    name = "store_journal",
    deps = ["//c10d/store:wire"],
)

tandem_fuzzer(
    name = "store_reply",
    deps = [
        "//c10d/store",
        "//c10d/store:wire",
    ],
)

tandem_fuzzer(
    name = "peer_message",
    deps = [
        "//c10d:backend",
        "//c10d:message_matcher",
        "//c10d/net:backend",
        "//c10d/net:connection",
        "//c10d/net:failure_detector",
        "//c10d/net:transport",
    ],
)

tandem_fuzzer(
    name = "rendezvous_record",
    deps = [
        "//c10d:backend",
        "//c10d:rendezvous",
        "//c10d/store",
    ],
)

tandem_fuzzer(
    name = "shared_block",
    deps = [
        "//allocator",
        "//allocator:allocator_private",
        "//core/os",
    ],
)

tandem_fuzzer(
    name = "rpc_frame",
    deps = [
        "//c10d/rpc:wire",
        "//c10d/rpc:wire_private",
    ],
)

tandem_fuzzer(
    name = "safetensors_file",
    deps = [
        "//core:safetensors",
        "//core/os",
    ],
)
