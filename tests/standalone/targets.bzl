"""Lists every public library with what it is allowed to depend on. BUILD makes a test of each."""

_CORE = ["core", "core/os"]
_STORE = _CORE + ["c10d/store"]
_GROUP = _STORE + ["allocator", "c10d", "c10d/job"]
_NET = _GROUP + ["c10d/algorithms", "c10d/net"]
_SHM = _NET + ["c10d/shm", "core/kernels", "@hwy"]
_NETWORK_BACKEND = _NET + ["core/kernels", "@hwy"]
_GLOO = _NETWORK_BACKEND + ["c10d/gloo", "@gloo"]
_UCX = _NETWORK_BACKEND + ["c10d/ucx", "@ucx"]
_VARIABLE = _CORE + ["core/kernels", "autograd", "autograd/engine", "@hwy"]

# Maps each library to the packages and the @repositories that it may depend on, directly or not.
# Abseil and Asio are always allowed.
PUBLIC_LIBRARIES = {
    "//allocator": _CORE + ["allocator"],
    "//autograd": _VARIABLE + ["@onednn"],
    "//autograd:variable": _VARIABLE,
    "//autograd/ddp": _VARIABLE + _GROUP + ["autograd/ddp"],
    "//autograd/ddp:checkpoint_folder": _VARIABLE + _GROUP + ["autograd/ddp", "@json"],
    "//autograd/ddp:elastic_trainer": _VARIABLE + _GROUP + ["autograd/ddp", "@json"],
    "//autograd/ddp:reducer": _GROUP + ["autograd", "autograd/ddp", "core/kernels", "@hwy"],
    "//autograd/distributed": _VARIABLE + _NET + ["autograd/distributed", "c10d/rpc"],
    "//autograd/engine": _CORE + ["autograd/engine"],
    "//c10d": _SHM + _GLOO + _UCX + ["c10d/hybrid", "c10d/tcp"],
    "//c10d:backend": _STORE + ["c10d"],
    "//c10d:launch": _STORE + ["c10d"],
    "//c10d:process_group": _GROUP + ["@hwy"],
    "//c10d/gloo": _GLOO,
    "//c10d/hybrid": _SHM + _NETWORK_BACKEND + ["c10d/hybrid"],
    "//c10d/nccl": _NET + ["c10d/nccl", "core/cuda", "@cuda"],
    "//c10d/rpc": _NET + ["c10d/rpc"],
    "//c10d/shm": _SHM,
    "//c10d/store": _STORE,
    "//c10d/tcp": _NETWORK_BACKEND + ["c10d/tcp"],
    "//c10d/ucx": _UCX,
    "//core": _CORE,
    "//core:dlpack": _CORE + ["@dlpack"],
    "//core:program": _CORE,
    "//core:safetensors": _CORE + ["core/kernels", "@hwy", "@json"],
    "//core/cuda": _CORE + ["core/cuda", "@cuda"],
    "//core/kernels": _CORE + ["core/kernels", "@hwy"],
    "//core/kernels:parallel": _CORE + ["core/kernels"],
    "//core/kernels:vectors": ["core/kernels", "@hwy"],
}
