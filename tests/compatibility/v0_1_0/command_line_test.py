#!/usr/bin/env python3
"""Runs each program of release 0.1.0 with the flags and variables that it had then.

The paths are relative to the test's runfiles. It is in Python so that it needs no compiling, and
none of Tandem's internal libraries for running processes.
"""

import json
import os
import socket
import struct
import subprocess
import tempfile
import unittest
from collections.abc import Mapping
from pathlib import Path
from typing import Any

HELLO = "examples/hello/hello"
LAUNCH = "tools/launch/launch"
COLLECTIVE_BENCH = "tools/collective_bench/collective_bench"
SAMPLE_TRACE = "tests/compatibility/v0_1_0/testdata/trace.csv"

# In seconds. Only a failing test ever waits this long.
TIMEOUT = 60

# The keys in the report of train, parameter_server and resilient_train.
TRAINING_KEYS = {
    "epoch_seconds": list,
    "backing_calls": int,
    "test_accuracy": float,
    "replicas_identical": bool,
    "peak_rss_bytes": int,
}

# The variables in which each launcher gives a process its rank and the job's size.
LAUNCHERS = [
    ("RANK", "WORLD_SIZE"),
    ("OMPI_COMM_WORLD_RANK", "OMPI_COMM_WORLD_SIZE"),
    ("PMI_RANK", "PMI_SIZE"),
    ("SLURM_PROCID", "SLURM_STEP_NUM_TASKS"),
]


class CommandLineTest(unittest.TestCase):
    def setUp(self) -> None:
        scratch = tempfile.TemporaryDirectory(dir=os.environ.get("TEST_TMPDIR"))
        self.folder = Path(self.enterContext(scratch))

    def start(
        self, *command: str, environment: Mapping[str, str] | None = None
    ) -> "subprocess.Popen[str]":
        """Starts a program with only these variables and PATH. It ends with the test."""
        process = subprocess.Popen(
            command,
            env={"PATH": os.environ["PATH"], **(environment or {})},
            stdout=subprocess.PIPE,
            stderr=subprocess.STDOUT,
            text=True,
        )
        self.enterContext(process)
        self.addCleanup(process.kill)
        return process

    def finish(self, process: "subprocess.Popen[str]", code: int = 0) -> str:
        """Waits for a program to exit with `code`, and returns its output and errors."""
        output = process.communicate(timeout=TIMEOUT)[0]
        self.assertEqual(process.returncode, code, f"{process.args!r} printed:\n{output}")
        return output

    def execute(
        self, *command: str, environment: Mapping[str, str] | None = None, code: int = 0
    ) -> str:
        return self.finish(self.start(*command, environment=environment), code)

    def report_of(self, keys: Mapping[str, type], *command: str) -> dict[str, Any]:
        """Runs a program with --report, and returns the report. It must have these typed keys."""
        path = self.folder / "report.json"
        path.unlink(missing_ok=True)
        self.execute(*command, f"--report={path}")
        report: dict[str, Any] = json.loads(path.read_text())
        for key, kind in keys.items():
            self.assertIsInstance(report.get(key), kind, key)
        return report

    def reserve_port(self) -> str:
        """Returns a loopback port that the kernel gives to no one else during the test.

        Nothing listens on it, so a store can still be hosted there.
        """
        holder = self.enterContext(socket.socket())
        holder.setsockopt(socket.SOL_SOCKET, socket.SO_REUSEADDR, 1)
        holder.bind(("127.0.0.1", 0))
        return str(holder.getsockname()[1])

    def tiny_data(self) -> str:
        """Writes a small data set in Fashion-MNIST's format, and returns the flag that names it."""
        count = 640
        labels = bytes(index % 10 for index in range(count))
        pixels = b"".join(bytes([25 * label]) * 784 for label in labels)
        for stem in ["train", "t10k"]:
            images_file = struct.pack(">4I", 0x803, count, 28, 28) + pixels
            labels_file = struct.pack(">2I", 0x801, count) + labels
            (self.folder / f"{stem}-images-idx3-ubyte").write_bytes(images_file)
            (self.folder / f"{stem}-labels-idx1-ubyte").write_bytes(labels_file)
        return f"--data={self.folder}"

    def test_launch(self) -> None:
        port = self.reserve_port()
        flags = ["--ranks=2", f"--port={port}", "--keep_going", "--grace=1s"]
        script = (
            "echo $RANK $WORLD_SIZE $LOCAL_RANK $LOCAL_WORLD_SIZE $MASTER_ADDR $MASTER_PORT"
            " $TORCHELASTIC_USE_AGENT_STORE ${OMP_NUM_THREADS:+threads}"
        )
        self.assertCountEqual(
            self.execute(LAUNCH, *flags, "--", "sh", "-c", script).splitlines(),
            [f"[rank {rank}] {rank} 2 {rank} 2 127.0.0.1 {port} True threads" for rank in [0, 1]],
        )

    def test_launch_keeps_the_thread_count_and_the_exit_code(self) -> None:
        command = [LAUNCH, "--", "sh", "-c", "exit $OMP_NUM_THREADS"]
        self.execute(*command, environment={"OMP_NUM_THREADS": "7"}, code=7)

    def test_help(self) -> None:
        for flag in ["--help", "-h"]:
            self.assertIn("--ranks", self.execute(LAUNCH, flag))

    def test_hello_under_each_launcher(self) -> None:
        self.assertIn("the sum is 3", self.execute(LAUNCH, "--", HELLO))
        for rank, size in LAUNCHERS:
            job = {"MASTER_ADDR": "127.0.0.1", "MASTER_PORT": self.reserve_port(), size: "2"}
            for process in [self.start(HELLO, environment=job | {rank: r}) for r in "01"]:
                self.assertEqual(self.finish(process), "the sum is 3\n")

    def test_interface_of_gloo(self) -> None:
        for names, code in [("lo,missing", 0), ("missing", 1)]:
            variables = {"TANDEM_BACKEND": "gloo", "GLOO_SOCKET_IFNAME": names}
            self.execute(LAUNCH, "--", HELLO, environment=variables, code=code)

    def test_store_server(self) -> None:
        port = self.reserve_port()
        flags = ["--host=127.0.0.1", f"--port={port}", "--max_connections=16", "--max_bytes=999999"]
        server = self.start("tools/store_server/store_server", *flags)
        assert server.stdout is not None
        self.assertEqual(server.stdout.readline(), f"serving a store at 127.0.0.1:{port}\n")
        job = {"RANK": "0", "WORLD_SIZE": "1", "MASTER_ADDR": "127.0.0.1", "MASTER_PORT": port}
        job["TORCHELASTIC_USE_AGENT_STORE"] = "True"
        self.assertEqual(self.execute(HELLO, environment=job), "the sum is 1\n")
        server.terminate()
        self.finish(server)

    def test_replay_reads_a_trace_of_the_release(self) -> None:
        replay = ["tools/replay/replay", f"--trace={Path(SAMPLE_TRACE).absolute()}"]
        keys = {"peak_live_bytes": int, "peak_reserved_bytes": int, "backing_calls": int}
        report = self.report_of(keys, *replay, "--segments", "--limit_bytes=67108864")
        self.assertEqual(report["peak_live_bytes"], 1100)
        self.execute(*replay, "--limit_bytes=1000", code=1)

        # Under `bazel run`, a relative path starts at the folder in which the user typed it.
        bazel_run = {"BUILD_WORKING_DIRECTORY": str(self.folder)}
        self.execute(*replay, "--plot=plot.svg", environment=bazel_run)
        self.assertIn("<svg", (self.folder / "plot.svg").read_text())

    def test_collective_bench(self) -> None:
        flags = ["--backend=shm", "--ranks=2", "--timeout=30s", "--sizes=8,64", "--bfloat16"]
        flags += ["--collective=allreduce", "--group_memory", f"--probe={self.folder / 'probe'}"]
        report = self.report_of({"8": list, "64": list}, COLLECTIVE_BENCH, *flags)
        microseconds, _round_trip_before, _round_trip_after = report["8"][0]
        self.assertGreater(microseconds, 0)

    def test_collective_bench_knows_each_collective(self) -> None:
        names = ["broadcast", "reduce", "allgather", "gather", "scatter", "reducescatter"]
        for name in [*names, "alltoall", "barrier", "send"]:
            self.execute(COLLECTIVE_BENCH, f"--collective={name}", "--sizes=8")

    def test_rpc_bench(self) -> None:
        self.execute("tools/rpc_bench/rpc_bench", "--time=1ms", "--tcp")

    def test_train(self) -> None:
        flags = ["--backend=shm", "--epochs=2", "--ranks=2", "--seed=1", "--timeout=30s"]
        report = self.report_of(TRAINING_KEYS, "examples/train/train", self.tiny_data(), *flags)
        self.assertEqual(len(report["epoch_seconds"]), 2)
        self.assertTrue(report["replicas_identical"])

    def test_pipeline(self) -> None:
        keys = {"test_accuracy": float, "max_gradient_error": float, "contexts_left": int}
        flags = [self.tiny_data(), "--epochs=1", "--seed=1", "--workers=2"]
        report = self.report_of(keys, "examples/pipeline/pipeline", *flags)
        self.assertEqual(report["contexts_left"], 0)

    def test_parameter_server(self) -> None:
        program = "examples/parameter_server/parameter_server"
        self.assertTrue(self.report_of(TRAINING_KEYS, program, "--steps=2")["replicas_identical"])

    def test_resilient_train(self) -> None:
        program = "examples/resilient_train/resilient_train"
        flags = ["--backend=shm", "--ranks=3", "--steps=4", "--kill_rank=2", "--kill_step=2"]
        report = self.report_of(TRAINING_KEYS, program, self.tiny_data(), *flags)
        self.assertTrue(report["replicas_identical"])

    def test_own_arrays(self) -> None:
        self.assertIn("of 4 is 2.000000", self.execute("examples/own_arrays/own_arrays"))


if __name__ == "__main__":
    unittest.main(verbosity=2)
