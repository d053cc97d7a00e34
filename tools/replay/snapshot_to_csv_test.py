#!/usr/bin/env python3
"""Runs snapshot_to_csv.py on snapshots in the format of torch.cuda.memory._snapshot()."""

import pickle
import subprocess
import sys
import tempfile
import unittest
from pathlib import Path

Record = dict[str, object]


def entry(action: str, address: int, size: int = 100, stream: int = 0) -> Record:
    return {"action": action, "addr": address, "size": size, "stream": stream, "frames": []}


def segment(device: int, address: int, *states: str) -> Record:
    """Returns a segment on stream 7, with a block of 512 bytes, 500 requested, in each state."""
    blocks = [{"size": 512, "requested_size": 500, "state": state} for state in states]
    return {"device": device, "address": address, "stream": 7, "blocks": blocks}


def snapshot(*histories: list[Record], segments: tuple[Record, ...] = ()) -> bytes:
    return pickle.dumps({"segments": list(segments), "device_traces": list(histories)})


class SnapshotToCsvTest(unittest.TestCase):
    def setUp(self) -> None:
        self.folder = Path(self.enterContext(tempfile.TemporaryDirectory()))

    def run_converter(self, content: bytes | None, *flags: str) -> subprocess.CompletedProcess[str]:
        """Converts a file that holds `content`, or a missing file if that is None."""
        path = self.folder / ("missing" if content is None else "memory.pickle")
        if content is not None:
            path.write_bytes(content)
        command = [sys.executable, "tools/replay/snapshot_to_csv.py", str(path), *flags]
        return subprocess.run(command, capture_output=True, text=True)

    def rows(self, content: bytes, *flags: str) -> list[str]:
        result = self.run_converter(content, *flags)
        self.assertEqual((result.returncode, result.stderr), (0, ""))
        header, *rows = result.stdout.splitlines()
        self.assertEqual(header, "op,id,bytes,stream")
        return rows

    def assert_refused(self, content: bytes | None, message: str, *flags: str) -> None:
        result = self.run_converter(content, *flags)
        self.assertEqual((result.returncode, result.stdout), (1, ""))
        self.assertIn(message, result.stderr)
        self.assertNotIn("Traceback", result.stderr)

    def test_frees_when_requested_and_the_result_replays(self) -> None:
        history: list[Record] = [
            entry("segment_alloc", 0x1000, 2 << 20),
            entry("alloc", 0x1000),
            entry("free_requested", 0x1000),
            entry("alloc", 0x2000, 300, stream=9),
            {"action": "oom", "size": 1 << 40, "stream": 0, "device_free": 0},
            entry("free_completed", 0x1000),
            entry("alloc", 0x1000, 50),
            entry("snapshot", 0, 0),
        ]
        self.assertEqual(
            self.rows(snapshot(history)),
            ["alloc,0x1000,100,0", "free,0x1000,100,0", "alloc,0x2000,300,9", "alloc,0x1000,50,0"],
        )
        trace = self.folder / "trace.csv"
        trace.write_text(self.run_converter(snapshot(history)).stdout)
        output = subprocess.check_output(["tools/replay/replay", f"--trace={trace}"], text=True)
        self.assertRegex(output, r"allocations +3\nstreams +2\npeak live bytes +350\n")

    def test_frees_when_completed_if_requests_were_skipped(self) -> None:
        history = [entry("alloc", 0x10), entry("free_completed", 0x10)]
        self.assertEqual(self.rows(snapshot(history)), ["alloc,0x10,100,0", "free,0x10,100,0"])

    def test_allocates_first_what_predates_a_late_or_wrapped_history(self) -> None:
        history = [
            entry("free_completed", 0x1000),  # The program dropped it before the history.
            entry("free_requested", 0x1400, 40, stream=7),
            entry("free_completed", 0x1400, 40, stream=7),
            entry("alloc", 0x1400, 500, stream=7),
        ]
        states = ("inactive", "active_allocated", "active_allocated", "active_pending_free")
        self.assertEqual(
            self.rows(snapshot(history, segments=(segment(0, 0x1000, *states),))),
            ["alloc,0x1200,500,7", "alloc,0x1400,40,7", "free,0x1400,40,7", "alloc,0x1400,500,7"],
        )

    def test_converts_one_device(self) -> None:
        segments = (segment(0, 0x1000, "active_allocated"), segment(1, 0x2000, "active_allocated"))
        expected = ["alloc,0x2000,500,7", "alloc,0x20,100,0"]
        one = snapshot([entry("snapshot", 0)], [entry("alloc", 0x20)], segments=segments)
        self.assertEqual(self.rows(one), expected)
        self.assert_refused(one, "--device=1", "--device=0")
        two = snapshot([entry("alloc", 0x10)], [entry("alloc", 0x20)], segments=segments)
        self.assertEqual(self.rows(two, "--device=1"), expected)
        self.assert_refused(two, "--device=0 or --device=1")

    def test_says_how_to_record_a_missing_or_incomplete_history(self) -> None:
        self.assert_refused(snapshot([], []), "no history of allocations; call torch.cuda")
        self.assert_refused(pickle.dumps([segment(0, 0x1000)]), "no history of allocations")
        self.assert_refused(snapshot([entry("alloc", 0x10)] * 2), "0x10 has two allocs")

    def test_refuses_what_is_no_snapshot(self) -> None:
        self.assert_refused(None, "No such file")
        for content in (b"", b"op,id,bytes\n", snapshot([entry("alloc", 1)])[:-9]):
            self.assert_refused(content, "not a snapshot")
        self.assert_refused(pickle.dumps({"weights": 1}), "no valid 'segments'")
        self.assert_refused(snapshot([entry("alloc", 0x10, -1)]), "no valid 'size'")

    def test_runs_no_code(self) -> None:
        marker = self.folder / "marker"
        self.assert_refused(f"cos\nmkdir\n(V{marker}\ntR.".encode(), "'os.mkdir'")
        self.assertFalse(marker.exists())


if __name__ == "__main__":
    unittest.main()
