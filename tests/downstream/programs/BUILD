# One small program for each component. This folder is copied into both consumers.

load("@rules_cc//cc:defs.bzl", "cc_binary", "cc_library")

[
    cc_binary(
        name = name,
        srcs = [name + ".cc"],
        deps = ["@tandem//" + target for target in targets],
    )
    for name, targets in {
        "allocator": ["allocator"],
        "autograd": ["autograd"],
        "data_parallel": [
            "autograd:variable",
            "autograd/ddp",
            "c10d",
        ],
        "engine": ["autograd/engine"],
        "rpc": [
            "autograd:variable",
            "autograd/distributed",
        ],
        "store": ["c10d/store"],
    }.items()
]

# In a consumer, neither of these may build.
cc_library(
    name = "private_target",
    tags = ["manual"],
    deps = ["@tandem//c10d:scheduler"],
)

genrule(
    name = "private_include",
    outs = ["private_header.cc"],
    cmd = "echo '#include \"tandem/allocator/cache/cache.h\"' >$@",
    tags = ["manual"],
)

cc_library(
    name = "private_header",
    srcs = ["private_header.cc"],
    tags = ["manual"],
    deps = ["@tandem//allocator"],
)
