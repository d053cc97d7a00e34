"""PyTorch's own distributed tests, which ship in its package, on the backend "tandem".

tests/pytorch/run runs them with --upstream. Those that need a GPU skip themselves.
"""

import multiprocessing
import os
import re
import tempfile
import unittest.mock

os.environ["BACKEND"] = "tandem"
# The tests of timeouts run only if they can make a group again through a file.
scratch = tempfile.TemporaryDirectory()
os.environ["INIT_METHOD"] = f"file://{scratch.name}/store"
os.environ.setdefault("WORLD_SIZE", "8")

import tandem.torch  # noqa: E402, F401
from torch.testing._internal import common_distributed, common_utils  # noqa: E402

# The tests decide at import which of them to skip. They skip a feature unless a table lists the
# backend for it, or unless the backend is Gloo or MPI. Tandem has all those features.
for feature in ("ddp", "subgroup", "plugin"):
    common_distributed.DistTestCases.backend_feature[feature].add("tandem")

skip_if = common_utils.skip_but_pass_in_sandcastle_if


def skip_unless_for_another_cpu_backend(condition, reason):
    is_for_cpu_backend = re.search("gloo|only mpi", reason, re.IGNORECASE)
    return skip_if(condition and not is_for_cpu_backend, reason)


common_utils.skip_but_pass_in_sandcastle_if = skip_unless_for_another_cpu_backend

from torch.testing._internal.distributed import distributed_test  # noqa: E402

distributed_test.PROFILING_SUPPORTED_BACKENDS.append("tandem")
distributed_test.SEND_RECV_PROFILING_SUPPORTED_BACKENDS.append("tandem")


class TestTandem(distributed_test.TestDistBackend, distributed_test.DistributedTest._DistTestBase):
    def setUp(self):
        super().setUp()
        # Forked ranks need not import PyTorch again, which would take most of the time.
        self._start_processes(multiprocessing.get_context("fork").Process)

    def _test_accumulate_gradients_no_sync(self, *arguments, **keywords):
        # It builds its CPU model only under this name. The group is Tandem's all the same.
        with unittest.mock.patch.object(distributed_test, "BACKEND", "gloo"):
            super()._test_accumulate_gradients_no_sync(*arguments, **keywords)

    @unittest.skip('PyTorch logs the name "custom" for every backend that is not its own')
    def test_ddp_logging_data_cpu(self):
        pass


if __name__ == "__main__":
    common_utils.run_tests()
