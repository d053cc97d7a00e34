"""Simulated hosts, a store server and launchers, for the scripts beside this file.

./run starts each script in namespaces of its own, where it acts as the router between the hosts and
runs the store. Each host is a network namespace behind one virtual Ethernet link.
"""

import contextlib
import os
import signal
import socket
import struct
import subprocess
import time
from collections.abc import Callable, Sequence
from pathlib import Path

BIN = Path(os.environ["TANDEM_BIN"])
STORE_HOST = "10.78.0.1"
STORE_PORT = 29500

# In seconds. Only a job that has hung takes this long to do what is awaited.
TIMEOUT = 120


class CheckFailed(Exception):
    """The job did not do what it must."""


def check(holds: object, message: str) -> None:
    """Raises CheckFailed with `message` unless `holds`."""
    if not holds:
        raise CheckFailed(message)


def await_condition(holds: Callable[[], object], what: str) -> None:
    """Polls until `holds` returns something true. `what` is for the error after TIMEOUT."""
    deadline = time.monotonic() + TIMEOUT
    while not holds():
        check(time.monotonic() < deadline, f"gave up waiting for {what}")
        time.sleep(0.005)


def ip(*commands: str, prefix: Sequence[str] = ()) -> None:
    """Runs commands of iproute2."""
    subprocess.run([*prefix, "ip", "-batch", "-"], input="\n".join(commands), text=True, check=True)


class Host:
    """One host, called "hostN". It lasts until the script ends."""

    def __init__(self, number: int) -> None:
        self.name = f"host{number}"
        self.address = f"10.78.{number}.2"
        holder = subprocess.Popen(
            ["unshare", "--net", "--uts", "sh", "-c", f"hostname {self.name}; echo; exec cat"],
            stdin=subprocess.PIPE,
            stdout=subprocess.PIPE,
        )
        assert holder.stdout
        holder.stdout.readline()  # It is in its namespaces now.
        self.holder = holder
        self.enter = ["nsenter", f"--target={holder.pid}", "--net", "--uts"]
        router = f"10.78.{number}.1"
        ip(
            f"link add {self.name} type veth peer name uplink netns {holder.pid}",
            f"address add {router}/24 dev {self.name}",
            f"link set {self.name} up",
        )
        ip(
            "link set lo up",
            "link set uplink up",
            f"address add {self.address}/24 dev uplink",
            f"route add default via {router}",
            prefix=self.enter,
        )
        self.reconnect()

    def cut_from_peers(self) -> None:
        """Drops what this host sends to the other hosts. It still reaches the store."""
        Path(f"/proc/sys/net/ipv4/conf/{self.name}/forwarding").write_text("0")

    def cut_from_all(self) -> None:
        """Also drops all that is sent to this host, with no error for the sender."""
        self.cut_from_peers()
        ip(f"route replace blackhole {self.address}/32")

    def reconnect(self) -> None:
        """Undoes any cut."""
        Path(f"/proc/sys/net/ipv4/conf/{self.name}/forwarding").write_text("1")
        ip(f"route replace {self.address}/32 dev {self.name}")


def make_hosts(count: int) -> list[Host]:
    """Sets up the router and `count` hosts. Call it once."""
    ip("link set lo up", f"address add {STORE_HOST}/32 dev lo")
    return [Host(number) for number in range(1, count + 1)]


class Job:
    """A store server with a journal in `folder`, and the launchers that use it."""

    def __init__(self, folder: Path, launch_flags: Sequence[str], program: Sequence[str]) -> None:
        self.folder = folder
        self.command = [
            str(BIN / "tools/launch/launch"),
            *(f"--store={STORE_HOST}:{STORE_PORT}", *launch_flags, "--", *program),
        ]
        self.launchers: dict[Host, subprocess.Popen[bytes]] = {}
        self.start_store()

    def __enter__(self) -> "Job":
        return self

    def __exit__(self, *error: object) -> None:
        for process in (*self.launchers.values(), self.store):
            process.kill()
            process.wait()

    def start_store(self) -> None:
        """Starts the server, and returns once it listens."""
        flags = [f"--host={STORE_HOST}", f"--port={STORE_PORT}", f"--journal={self.folder}/journal"]
        self.store = subprocess.Popen(
            [BIN / "tools/store_server/store_server", *flags], stdout=subprocess.PIPE
        )
        assert self.store.stdout
        with self.store.stdout as output:
            check(output.readline(), "the store did not start")

    def kill_store(self) -> None:
        self.store.kill()
        self.store.wait()

    def count_keys(self) -> int:
        """Asks the store for its number of keys, with VALIDATE and NUM_KEYS."""
        with socket.create_connection((STORE_HOST, STORE_PORT)) as connection:
            connection.sendall(struct.pack("=BIB", 0, 0x3C85F7CE, 7))
            return int(struct.unpack("=q", connection.recv(8, socket.MSG_WAITALL))[0])

    def launch(self, host: Host) -> None:
        """Starts the launcher of `host`. All launchers append their output to one file."""
        with (self.folder / "output").open("ab") as output:
            self.launchers[host] = subprocess.Popen(
                [*host.enter, *self.command], stdout=output, stderr=output
            )

    def kill_launcher(self, host: Host) -> None:
        """Kills the launcher of `host`, and with it the ranks there."""
        launcher = self.launchers.pop(host)
        launcher.kill()
        launcher.wait()

    def ranks_on(self, host: Host) -> list[int]:
        """Returns the pids of the ranks on `host`, oldest first."""
        if (launcher := self.launchers.get(host)) is None or launcher.poll() is not None:
            return []
        children = Path(f"/proc/{launcher.pid}/task/{launcher.pid}/children").read_text()
        return sorted(map(int, children.split()))

    def output(self) -> str:
        return (self.folder / "output").read_text(errors="replace")

    def await_output(self, text: str, after: int = 0) -> int:
        """Waits until the output has `text` beyond position `after`, and returns where it ends."""

        def has_text() -> bool:
            is_running = any(launcher.poll() is None for launcher in self.launchers.values())
            found = text in self.output()[after:]
            check(found or is_running, f"the job ended before it printed {text!r}")
            return found

        await_condition(has_text, repr(text))
        return self.output().index(text, after) + len(text)

    def await_success(self) -> None:
        """Waits for every launcher to exit, which each must with code 0."""
        for host, launcher in self.launchers.items():
            await_condition(lambda: launcher.poll() is not None, f"{host.name} to end")  # noqa: B023
            check(launcher.returncode == 0, f"{host.name} exited with {launcher.returncode}")


def send_signal(pid: int, number: signal.Signals) -> None:
    """Signals a rank, unless it has ended."""
    with contextlib.suppress(ProcessLookupError):
        os.kill(pid, number)
