"""torch.distributed's gloo backend: plain TCP, with no encryption and no tolerance of faults."""

import os
import time

import torch
import torch.distributed as dist

PORT = 29500


class GlooRank:
    FOUNDER_FIRST = False

    def __init__(self, place):
        self.place = place
        os.environ["GLOO_SOCKET_IFNAME"] = "eth0"

    def connect(self, addresses):
        self.addresses = addresses or [f"tcp://{self.place.address}:{PORT}"]
        return self.addresses

    def join(self, peers):
        dist.init_process_group("gloo", self.addresses[0], rank=self.place.index, world_size=peers)


class GlooAllReduce(GlooRank):
    def __init__(self, place, values):
        super().__init__(place)
        self.tensor = torch.randn(values)

    def round(self):
        started = time.monotonic()
        dist.all_reduce(self.tensor)
        return started, time.monotonic()
