"""One end of a bare TCP stream, which shows what a link can carry. on_hosts.sh runs two of these.

Rank 1 sends, and rank 0 prints the median bytes per second over several pieces of the stream.
"""

import os
import socket
import statistics
import time

PIECE_BYTES = 16 << 20
PIECES = 8


def receive(address: tuple[str, int]) -> None:
    """Accepts the stream, and prints its rate."""
    piece = bytearray(PIECE_BYTES)
    rates = []
    with socket.create_server(address) as listener, listener.accept()[0] as stream:
        for _ in range(PIECES):
            start = time.monotonic()
            if stream.recv_into(piece, PIECE_BYTES, socket.MSG_WAITALL) < PIECE_BYTES:
                raise SystemExit("stream_rank.py: the stream ended early")
            rates.append(PIECE_BYTES / (time.monotonic() - start))
    print(statistics.median(rates))


def send(address: tuple[str, int]) -> None:
    """Waits for the receiver to listen, and sends it the stream."""
    while True:
        try:
            stream = socket.create_connection(address)
            break
        except ConnectionRefusedError:
            time.sleep(0.01)
    piece = bytes(PIECE_BYTES)
    with stream:
        for _ in range(PIECES):
            stream.sendall(piece)


if __name__ == "__main__":
    role = receive if os.environ["RANK"] == "0" else send
    role((os.environ["MASTER_ADDR"], int(os.environ["MASTER_PORT"])))
