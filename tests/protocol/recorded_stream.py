"""A stream that plays back fixed bytes, for the tests and the fuzzer of the wire format."""

from collabopt.swarm.rpc.link import PeerError, WireLink


class RecordedStream:
    """Gives `data` and then closes. It keeps what is written, and how much was asked for at once."""

    remote = "the-sender"

    def __init__(self, data=b""):
        self.bytes_received = 0
        self.largest_read = 0
        self.written = bytearray()
        self._data = data

    async def read(self, size):
        self.largest_read = max(self.largest_read, size)
        start, stop = self.bytes_received, self.bytes_received + size
        if stop > len(self._data):
            raise ConnectionResetError
        self.bytes_received = stop
        return bytearray(self._data[start:stop])

    def write(self, *parts, more=False):
        self.written += b"".join(parts)


def wire_bytes(frames):
    """What a link writes for these messages and chunks, after its preamble."""
    stream = RecordedStream()
    link = WireLink(stream)
    stream.written.clear()
    for frame in frames:
        link.send(frame)
    return bytes(stream.written)


async def read_frames(stream, max_data):
    """The frames that a link takes from `stream`, and the `PeerError` that ends them."""
    link, frames = WireLink(stream), []
    try:
        while True:
            frames.append(await link.next_frame(max_data=max_data))
    except PeerError as error:
        return frames, error
