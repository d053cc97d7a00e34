load("//tools/build:defs.bzl", "tandem_binary", "tandem_library")

tandem_binary(
    name = "gpt2",
    srcs = ["main.cc"],
    visibility = ["//visibility:public"],
    deps = [
        ":parts",
        "//allocator",
        "//autograd/ddp:elastic_trainer",
        "//c10d",
        "//core",
        "//core:program",
        "//examples/train:parts",
    ],
)

PARTS = [
    "model",
    "model_folder",
    "progress",
    "sample",
    "settings",
    "tokens",
]

# The model, its files, the flags and the output.
tandem_library(
    name = "parts",
    srcs = [part + ".cc" for part in PARTS],
    hdrs = [part + ".h" for part in PARTS],
    deps = [
        "//autograd",
        "//autograd/ddp:checkpoint_folder",
        "//core",
        "//core:safetensors",
        "//examples/train:parts",
        "@com_google_absl//absl/flags:flag",
        "@com_google_absl//absl/status:statusor",
        "@com_google_absl//absl/strings",
        "@com_google_absl//absl/time",
        "@nlohmann_json//:json",
        "@zlib",
    ],
)
