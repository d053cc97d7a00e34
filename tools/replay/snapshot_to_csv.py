#!/usr/bin/env python3
"""Converts a PyTorch memory snapshot to a trace for //tools/replay, on standard output.

The snapshot is the file that torch.cuda.memory._dump_snapshot writes. PyTorch is not needed.
"""

import argparse
import csv
import pickle
import reprlib
import sys
from collections.abc import Iterator
from typing import NamedTuple, NoReturn, TypeVar

T = TypeVar("T")

HOW_TO_RECORD = (
    "call torch.cuda.memory._record_memory_history() before the workload, and skip no actions"
)


class SnapshotError(Exception):
    """Says why a file cannot be converted."""


class Event(NamedTuple):
    """An allocation or a free. The address identifies a block for as long as it is live."""

    op: str  # "alloc" or "free".
    address: int
    size: int
    stream: int


class DataUnpickler(pickle.Unpickler):
    """Loads only plain data. A pickle can run code only through a class or function it names."""

    def find_class(self, module: str, name: str) -> NoReturn:
        raise pickle.UnpicklingError(f"it names the class or function {f'{module}.{name}'!r}")


def load(path: str) -> object:
    """Returns the data in the pickle at `path`."""
    with open(path, "rb") as file:
        try:
            return DataUnpickler(file).load()
        except Exception as error:  # A damaged pickle can raise nearly any type.
            reason = str(error) or type(error).__name__
            raise SnapshotError(f"not a snapshot, which is a pickle of data: {reason}") from error


def field(record: object, key: str, kind: type[T], default: T | None = None) -> T:
    """Returns `record[key]`, which must be a `kind`. The key is optional if it has a default."""
    value = record.get(key, default) if isinstance(record, dict) else None
    if not isinstance(value, kind) or (isinstance(value, int) and not 0 <= value < 2**64):
        raise SnapshotError(f"not a snapshot: no valid {key!r} in {reprlib.repr(record)}")
    return value


def choose_history(snapshot: object, device: int | None) -> tuple[int, list[object]]:
    """Returns the number and the history of `device`, or of the only device that allocated."""
    if isinstance(snapshot, list):  # torch.cuda.memory_snapshot() returns only the segments.
        snapshot = {"segments": snapshot}
    field(snapshot, "segments", list)  # Tells a snapshot with no history from another pickle.
    histories: dict[int, list[object]] = {}
    for index, history in enumerate(field(snapshot, "device_traces", list, [])):
        if not isinstance(history, list):
            raise SnapshotError(f"not a snapshot: the history of device {index} is not a list")
        if any(field(entry, "action", str) == "alloc" for entry in history):
            histories[index] = history
    if not histories:
        raise SnapshotError(f"the snapshot has no history of allocations; {HOW_TO_RECORD}")
    if device is None and len(histories) == 1:
        (device,) = histories
    if device is None or device not in histories:
        choices = " or ".join(f"--device={index}" for index in histories)
        raise SnapshotError(f"choose a device that has a history of allocations: {choices}")
    return device, histories[device]


def recorded_events(history: list[object]) -> Iterator[Event]:
    """Yields the allocations and frees in `history`, which PyTorch lists oldest first."""
    actions = [field(entry, "action", str) for entry in history]
    # A block is freed when the program drops it. free_completed comes once other streams have
    # finished with it, a delay that belongs to PyTorch's allocator and not to the workload.
    free = "free_requested" if "free_requested" in actions else "free_completed"
    for action, entry in zip(actions, history, strict=True):
        if action in ("alloc", free):
            yield Event(
                "alloc" if action == "alloc" else "free",
                field(entry, "addr", int),
                field(entry, "size", int),
                field(entry, "stream", int),
            )


def final_blocks(snapshot: object, device: int) -> Iterator[Event]:
    """Yields an allocation for each block that was live on `device` when the snapshot was taken."""
    for segment in field(snapshot, "segments", list):
        if field(segment, "device", int, 0) != device:
            continue
        # The blocks fill their segment in order. Not every snapshot gives their addresses.
        address = field(segment, "address", int)
        for block in field(segment, "blocks", list):
            size = field(block, "size", int)
            if field(block, "state", str) == "active_allocated":
                requested = field(block, "requested_size", int, size)
                yield Event("alloc", address, requested, field(segment, "stream", int))
            address += size


def convert(snapshot: object, device: int | None) -> list[Event]:
    """Returns a device's events, after an allocation for each block that predates its history."""
    device, history = choose_history(snapshot, device)
    events = list(recorded_events(history))
    # A block predates the history if its free is the first event at its address, or if it is live
    # at the end and its address has no event.
    earlier: list[Event] = []
    last_op: dict[int, str] = {}
    for event in events:
        if event.address not in last_op and event.op == "free":
            earlier.append(event._replace(op="alloc"))
        if last_op.get(event.address) == event.op:
            raise SnapshotError(
                f"the history is incomplete: address {event.address:#x} has two {event.op}s in a "
                f"row; {HOW_TO_RECORD}"
            )
        last_op[event.address] = event.op
    earlier += (block for block in final_blocks(snapshot, device) if block.address not in last_op)
    return sorted(earlier) + events


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("snapshot", help="the pickle to read")
    parser.add_argument("--device", type=int, help="the GPU's index, if several have a history")
    arguments = parser.parse_args()
    try:
        events = convert(load(arguments.snapshot), arguments.device)
        writer = csv.writer(sys.stdout, lineterminator="\n")
        writer.writerow(("op", "id", "bytes", "stream"))
        # Spreadsheets would round an address in decimal, but keep one in hexadecimal as text.
        writer.writerows((op, hex(address), size, stream) for op, address, size, stream in events)
        sys.stdout.flush()
    except SnapshotError as error:
        sys.exit(f"{parser.prog}: {arguments.snapshot}: {error}")
    except OSError as error:
        sys.exit(f"{parser.prog}: {error}")


if __name__ == "__main__":
    main()
