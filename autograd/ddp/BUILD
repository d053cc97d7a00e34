load("//tools/build:defs.bzl", "tandem_library")

# DataParallel, which averages the gradients of Variables over a group, the optimizer that can shard
# its state, and differentiable collectives.
tandem_library(
    name = "ddp",
    srcs = [
        "collectives.cc",
        "data_parallel.cc",
        "optimizer/optimizer.cc",
        "optimizer/shard_reducer.cc",
        "optimizer/sharded_optimizer.cc",
        "optimizer/staging_ring.cc",
        "replica/replica.cc",
    ],
    hdrs = [
        "collectives.h",
        "data_parallel.h",
        "optimizer.h",
        "tensor_part.h",
    ],
    implementation_deps = [
        ":reducer_private",
        "//autograd:variable_private",
        "//core",
        "//core:core_private",
        "@com_google_absl//absl/status",
    ],
    private_hdrs = [
        "optimizer/shard_reducer.h",
        "optimizer/sharded_optimizer.h",
        "optimizer/staging_ring.h",
        "replica/replica.h",
    ],
    visibility = ["//visibility:public"],
    deps = [
        ":reducer",
        "//autograd:variable",
        "//c10d:process_group",
        "@com_google_absl//absl/status:statusor",
        "@com_google_absl//absl/types:span",
    ],
)

# Saves and restores the state of a job, from all its ranks. Only this target needs a JSON library.
tandem_library(
    name = "checkpoint_folder",
    srcs = [
        "checkpoint/checkpoint_folder.cc",
        "checkpoint/rank_file.cc",
    ],
    hdrs = ["checkpoint_folder.h"],
    implementation_deps = [
        ":reducer_private",
        "//core",
        "//core:safetensors",
        "//core/os",
        "//core/os:back_off",
        "//core/os:files",
        "@com_google_absl//absl/strings",
        "@com_google_absl//absl/time",
    ],
    private_hdrs = ["checkpoint/rank_file.h"],
    visibility = ["//visibility:public"],
    deps = [
        ":ddp",
        "//c10d:process_group",
        "@com_google_absl//absl/status:statusor",
        "@com_google_absl//absl/types:span",
    ],
)

# A training loop that goes on when ranks are lost, and takes in their replacements.
tandem_library(
    name = "elastic_trainer",
    srcs = [
        "elastic/elastic_trainer.cc",
        "elastic/state_transfer.cc",
    ],
    hdrs = ["elastic_trainer.h"],
    implementation_deps = [
        ":reducer_private",
        "//autograd:variable_private",
        "//core",
        "//core/os:back_off",
        "@com_google_absl//absl/strings",
    ],
    private_hdrs = ["elastic/state_transfer.h"],
    visibility = ["//visibility:public"],
    deps = [
        ":checkpoint_folder",
        ":ddp",
        "//c10d:process_group",
        "@com_google_absl//absl/status",
        "@com_google_absl//absl/status:statusor",
        "@com_google_absl//absl/time",
    ],
)

# Averages gradients from any source, in buckets. It needs neither the engine nor Variables.
tandem_library(
    name = "reducer",
    srcs = [
        "hooks.cc",
        "reducer/bucket_layout.cc",
        "reducer/bucket_memory.cc",
        "reducer/bucket_reducer.cc",
        "reducer/end_of_step.cc",
        "reducer/metadata_collectives.cc",
        "reducer/reducer.cc",
    ],
    hdrs = [
        "hooks.h",
        "reducer.h",
    ],
    implementation_deps = [
        "//allocator",
        "//autograd:op_context",
        "//core:core_private",
        "//core/kernels",
        "//core/kernels:kernels_private",
        "@com_google_absl//absl/functional:function_ref",
    ],
    private_hdrs = [
        "reducer/bucket_layout.h",
        "reducer/bucket_memory.h",
        "reducer/bucket_reducer.h",
        "reducer/collective_order_hash.h",
        "reducer/metadata_collectives.h",
    ],
    visibility = ["//visibility:public"],
    deps = [
        "//c10d:process_group",
        "//core",
        "@com_google_absl//absl/status",
        "@com_google_absl//absl/status:statusor",
        "@com_google_absl//absl/types:span",
    ],
)
