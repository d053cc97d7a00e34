load("//tools/build:defs.bzl", "tandem_double")

# A fake NCCL, which replaces the real one when this folder and the CUDA double's are on
# LD_LIBRARY_PATH. A test that passes on it has not passed on a GPU. api.cc says what it models.
tandem_double(
    name = "libnccl.so.2",
    srcs = [
        "api.cc",
        "communicator.cc",
        "communicator.h",
        "kernel.cc",
        "kernel.h",
        "socket_mesh.cc",
        "socket_mesh.h",
    ],
    linkopts = ["-ldl"],
    visibility = ["//:internal"],
    deps = ["@cuda//:nccl_headers"],
)
