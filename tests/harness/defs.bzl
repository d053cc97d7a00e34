"""Tests whose ranks are real processes. docs/guides/testing.md is the guide."""

load("@rules_cc//cc:defs.bzl", "cc_test")

_BACKENDS = ["gloo", "hybrid", "shm", "tcp", "ucx"]

def tandem_distributed_test(name, world_size = 2, backends = ["shm"], deps = [], env = {}, tags = [], **kwargs):
    """A cc_test that runs each TEST_P(DistributedTest, ...) at each size, on each backend.

    It sees no network but a loopback interface of its own. The harness supplies main().

    Args:
      name: the test's.
      world_size: a number of ranks, or a list of them.
      backends: some of "shm", "tcp", "hybrid", "ucx" and "gloo".
      deps: as for cc_test. The harness and GoogleTest are added.
      env: as for cc_test.
      tags: as for cc_test.
      **kwargs: the rest of cc_test's arguments.
    """
    sizes = world_size if type(world_size) == "list" else [world_size]
    if not sizes or [size for size in sizes if type(size) != "int" or size < 1]:
        fail("world_size must be a positive number or a list of them, not %r" % (world_size,))
    if type(backends) != "list" or not backends or [each for each in backends if each not in _BACKENDS]:
        fail("backends must list some of %r, not %r" % (_BACKENDS, backends))
    cc_test(
        name = name,
        deps = deps + [Label("//tests/harness:distributed")],
        env = env | {
            "TANDEM_TEST_BACKENDS": ",".join(backends),
            "TANDEM_TEST_WORLD_SIZES": ",".join([str(size) for size in sizes]),
        },
        tags = tags + ["block-network"],
        **kwargs
    )
