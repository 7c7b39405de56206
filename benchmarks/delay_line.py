"""Link delay for kernels without netem: `delay_line.py SECONDS FD FD` holds frames between two tap devices.

It ends when its standard input closes, so it cannot outlive the network's owner.
"""

import os
import select
import sys
import time
from collections import deque
from contextlib import suppress

# The taps offload segmentation, so one frame is up to 64 KiB of TCP. That is what makes Python fast enough.
LARGEST_FRAME = 1 << 17
# While frames are held, the taps are read at this period and not at each arrival, which saves most wake-ups.
TICK = 0.001


def carry(delay, left, right):
    held = deque()
    while True:
        if held:
            time.sleep(TICK)
        ready, _, _ = select.select([sys.stdin, left, right], [], [], 0 if held else None)
        if sys.stdin in ready:
            return
        now = time.monotonic()
        for source in ready:
            target = right if source == left else left
            with suppress(BlockingIOError):
                while True:
                    held.append((now + delay - TICK, target, os.read(source, LARGEST_FRAME)))
        while held and held[0][0] <= now:
            _, target, frame = held.popleft()
            with suppress(OSError):  # a link that is down loses its frames
                os.write(target, frame)


if __name__ == "__main__":
    carry(float(sys.argv[1]), int(sys.argv[2]), int(sys.argv[3]))
