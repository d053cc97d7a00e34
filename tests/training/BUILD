load("//tools/build:defs.bzl", "tandem_test")

# Tests of the sharded optimizer, of checkpoints and of //examples/gpt2.
tandem_test(
    name = "training_test",
    srcs = [
        "checkpoint_test.cc",
        "gpt2_test.cc",
        "sharding_test.cc",
        "small_job.h",
    ],
    data = glob(["testdata/**"]) + [
        "//examples/gpt2",
        "//tools/launch",
    ],
    linkopts = ["-Wl,--wrap=fsync,--wrap=rename"],
    deps = [
        "//allocator",
        "//autograd",
        "//autograd:testing",
        "//autograd/ddp",
        "//autograd/ddp:checkpoint_folder",
        "//core:safetensors",
        "//tests/harness:command",
        "@nlohmann_json//:json",
    ],
)
