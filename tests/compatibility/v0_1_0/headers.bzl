"""The public libraries of release 0.1.0, and a check that each still offers its headers."""

load("//tools/build:defs.bzl", "tandem_library")

# For each library: its own public headers, and the libraries whose headers its users got too.
# Those come earlier in the table.
_LIBRARIES = {
    "@tandem//core": struct(
        headers = [
            "backing.h",
            "deadline.h",
            "device.h",
            "device_memory.h",
            "dtype.h",
            "executor.h",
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
        exports = [],
    ),
    "@tandem//core/cuda": struct(
        headers = ["cuda.h"],
        exports = ["@tandem//core"],
    ),
    "@tandem//core/kernels": struct(
        headers = ["combine.h", "reduce.h"],
        exports = ["@tandem//core"],
    ),
    "@tandem//core:dlpack": struct(
        headers = ["dlpack.h"],
        exports = ["@tandem//core"],
    ),
    "@tandem//core:program": struct(
        headers = ["program.h"],
        exports = [],
    ),
    "@tandem//allocator": struct(
        headers = [
            "caching_allocator.h",
            "memory_resource.h",
            "options.h",
            "sharing.h",
            "snapshot.h",
            "stats.h",
            "trace.h",
        ],
        exports = ["@tandem//core"],
    ),
    "@tandem//c10d:launch": struct(
        headers = ["launch.h", "launcher_environment.h"],
        exports = [],
    ),
    "@tandem//c10d/store": struct(
        headers = [
            "file_store.h",
            "memory_store.h",
            "prefix_store.h",
            "store.h",
            "tcp_store.h",
            "tcp_store_server.h",
            "wire_store.h",
        ],
        exports = [],
    ),
    "@tandem//c10d:backend": struct(
        headers = [
            "backend.h",
            "doorbell.h",
            "fault.h",
            "flight_record.h",
            "member.h",
            "network_options.h",
            "operation.h",
            "signature.h",
        ],
        exports = ["@tandem//c10d/store", "@tandem//core"],
    ),
    "@tandem//c10d:process_group": struct(
        headers = ["peer_op.h", "process_group.h"],
        exports = ["@tandem//c10d:backend", "@tandem//core"],
    ),
    "@tandem//c10d/gloo": struct(
        headers = ["gloo.h"],
        exports = ["@tandem//c10d:backend"],
    ),
    "@tandem//c10d/shm": struct(
        headers = ["shm.h"],
        exports = ["@tandem//c10d:backend"],
    ),
    "@tandem//c10d/hybrid": struct(
        headers = ["hybrid.h"],
        exports = ["@tandem//c10d/shm", "@tandem//c10d:backend"],
    ),
    "@tandem//c10d": struct(
        headers = ["c10d.h"],
        exports = [
            "@tandem//c10d/gloo",
            "@tandem//c10d/hybrid",
            "@tandem//c10d/shm",
            "@tandem//c10d/store",
            "@tandem//c10d:launch",
            "@tandem//c10d:process_group",
        ],
    ),
    "@tandem//c10d/nccl": struct(
        headers = ["nccl.h"],
        exports = ["@tandem//c10d:backend"],
    ),
    "@tandem//c10d/rpc": struct(
        headers = ["agent.h", "client.h", "codec.h", "message.h", "router.h"],
        exports = ["@tandem//c10d/store", "@tandem//c10d:backend", "@tandem//core"],
    ),
    "@tandem//autograd/engine": struct(
        headers = ["engine.h", "node.h"],
        exports = ["@tandem//core"],
    ),
    "@tandem//autograd:variable": struct(
        headers = [
            "backward.h",
            "checkpoint.h",
            "function.h",
            "grad_check.h",
            "ops.h",
            "optimizers.h",
            "scopes.h",
            "variable.h",
        ],
        exports = ["@tandem//autograd/engine", "@tandem//core"],
    ),
    "@tandem//autograd": struct(
        headers = ["autograd.h", "matmul.h"],
        exports = ["@tandem//autograd:variable"],
    ),
    "@tandem//autograd/ddp:reducer": struct(
        headers = ["hooks.h", "reducer.h"],
        exports = ["@tandem//c10d:process_group", "@tandem//core"],
    ),
    "@tandem//autograd/ddp": struct(
        headers = ["collectives.h", "data_parallel.h"],
        exports = [
            "@tandem//autograd/ddp:reducer",
            "@tandem//autograd:variable",
            "@tandem//c10d:process_group",
        ],
    ),
    "@tandem//autograd/distributed": struct(
        headers = ["context.h", "optimizer.h"],
        exports = ["@tandem//autograd:variable", "@tandem//c10d/rpc"],
    ),
    "@tandem//tests/harness:matchers": struct(
        headers = ["matchers.h"],
        exports = ["@tandem//core"],
    ),
    "@tandem//tests/harness": struct(
        headers = ["codec.h", "ranks.h"],
        exports = ["@tandem//c10d", "@tandem//core", "@tandem//tests/harness:matchers"],
    ),
    "@tandem//tests/conformance": struct(
        headers = ["conformance.h"],
        exports = [
            "@tandem//allocator",
            "@tandem//c10d:process_group",
            "@tandem//core",
            "@tandem//tests/harness",
        ],
    ),
    "@tandem//tests/harness:distributed": struct(
        headers = ["distributed.h"],
        exports = ["@tandem//tests/harness", "@tandem//tests/harness:matchers"],
    ),
    "@tandem//tools/build:sanitizer_options": struct(
        headers = [],
        exports = [],
    ),
}

# A format for printf, which takes a header's path twice.
_CHECK = '#if !__has_include("%s")\\n#error "%s is out of reach"\\n#endif\\n'

def header_checks(name):
    """Declares a check for each library, which builds only if all its headers are within reach.

    A check depends on that library alone. It includes nothing, so it takes no time to compile.

    Args:
      name: the suffix of each target's name, as in c10d_store_NAME.
    """
    offered = {}
    for label, library in _LIBRARIES.items():
        path = label.removeprefix("@tandem//")
        headers = ["tandem/{}/{}".format(path.split(":")[0], header) for header in library.headers]
        for exported in library.exports:
            headers += [header for header in offered[exported] if header not in headers]
        offered[label] = headers

        check = "{}_{}".format(path.replace("/", "_").replace(":", "_"), name)
        arguments = " ".join([header + " " + header for header in headers])
        native.genrule(
            name = check + "_source",
            outs = [check + ".cc"],
            cmd = "printf '{}' {} >$@".format(_CHECK, arguments) if headers else "touch $@",
        )
        tandem_library(
            name = check,
            testonly = True,
            srcs = [check + ".cc"],
            deps = [label],
        )
