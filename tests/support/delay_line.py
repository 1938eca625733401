"""A cable that delays every frame, for kernels without netem."""

import contextlib
import fcntl
import os
import select
import struct
import threading
import time
from collections import deque
from collections.abc import Iterator

TUNSETIFF = 0x400454CA
TAP_WITHOUT_HEADER = 0x1002
LARGEST_FRAME = 1 << 16


def _relay(ends: tuple[int, int], stop: int, delay_s: float) -> None:
    under_way: deque[tuple[float, int, bytes]] = deque()
    while True:
        wait = max(under_way[0][0] - time.monotonic(), 0) if under_way else None
        for end in select.select([*ends, stop], [], [], wait)[0]:
            if end == stop:
                return
            other = ends[1 - ends.index(end)]
            under_way.append((time.monotonic() + delay_s, other, os.read(end, LARGEST_FRAME)))
        while under_way and under_way[0][0] <= time.monotonic():
            _, end, frame = under_way.popleft()
            with contextlib.suppress(OSError):  # that end is not up yet
                os.write(end, frame)


@contextlib.contextmanager
def delay_line(names: tuple[str, str], delay_s: float) -> Iterator[None]:
    """Makes two interfaces, which may be moved to other namespaces, and end with the block."""
    with contextlib.ExitStack() as stack:

        def owned(descriptor: int) -> int:
            stack.callback(os.close, descriptor)
            return descriptor

        def tap(name: str) -> int:
            end = owned(os.open("/dev/net/tun", os.O_RDWR))
            fcntl.ioctl(end, TUNSETIFF, struct.pack("16sH22x", name.encode(), TAP_WITHOUT_HEADER))
            return end

        ends, stop = (tap(names[0]), tap(names[1])), owned(os.eventfd(0))
        thread = threading.Thread(target=_relay, args=(ends, stop, delay_s))
        thread.start()
        stack.callback(thread.join)
        stack.callback(os.eventfd_write, stop, 1)
        yield
