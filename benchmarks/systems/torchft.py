"""torchft's DiLoCo over gloo, with its lighthouse on the first peer's host."""

import os
import subprocess
import sys
import sysconfig
import venv
from datetime import timedelta
from importlib import import_module
from pathlib import Path

import torch
from torch.distributed import TCPStore

from benchmarks.crew import BenchmarkError
from benchmarks.systems.trainer import Trainer

VERSION = "0.2.0"
# torchft breaks with newer opentelemetry packages, so it gets an environment of its own.
TELEMETRY = [f"opentelemetry-{name}==1.39.*" for name in ("api", "sdk", "exporter-otlp-proto-http")]
ENVIRONMENT = Path(__file__).resolve().parents[2] / ".venv-torchft"
PACKAGES = Path(sysconfig.get_path("platlib", "venv", {"base": ENVIRONMENT, "platbase": ENVIRONMENT}))
LIGHTHOUSE_PORT = 29510
TIMEOUT = timedelta(seconds=120)


def install():
    """Make torchft's environment, once. It holds no torch: all systems run on the same one."""
    if (PACKAGES / f"torchft-{VERSION}.dist-info").exists():
        return
    venv.create(ENVIRONMENT, with_pip=True)
    for packages in (TELEMETRY, ["--no-deps", f"torchft=={VERSION}"]):
        command = [ENVIRONMENT / "bin" / "python", "-m", "pip", "install", *packages]
        done = subprocess.run(command, capture_output=True, text=True)
        if done.returncode:
            raise BenchmarkError(f"pip could not install {' '.join(packages)}:\n{done.stderr}")


class Torchft(Trainer):
    FOUNDER_FIRST = False

    def __init__(self, place, workload):
        super().__init__(place, workload)
        os.environ["GLOO_SOCKET_IFNAME"] = "eth0"
        sys.path.insert(0, str(PACKAGES))
        self.torchft = import_module("torchft")

    def connect(self, addresses):
        self.addresses = addresses or [f"http://{self.place.address}:{LIGHTHOUSE_PORT}"]
        return self.addresses

    def join(self, peers, sync_every, fragments=1, fragment_sync_delay=0):
        if self.place.index == 0:
            server = import_module("torchft.coordination").LighthouseServer
            self.lighthouse = server(bind=f"[::]:{LIGHTHOUSE_PORT}", min_replicas=peers, quorum_tick_ms=10)
        self.store = TCPStore(self.place.address, 0, is_master=True, wait_for_workers=False)
        manager = self.torchft.Manager(
            pg=self.torchft.ProcessGroupGloo(timeout=TIMEOUT),
            load_state_dict=self.work.model.load_state_dict,
            state_dict=self.work.model.state_dict,
            min_replica_size=peers,
            use_async_quorum=False,
            init_sync=False,
            timeout=TIMEOUT,
            rank=0,
            world_size=1,
            store_addr=self.place.address,
            store_port=self.store.port,
            lighthouse_addr=self.addresses[0],
            replica_id=f"peer{self.place.index}",
            hostname=self.place.address,
        )
        parts = [self.work.model[start::fragments] for start in range(fragments)]
        outer = [torch.optim.SGD(part.parameters(), lr=0.7, momentum=0.9, nesterov=True) for part in parts]
        diloco = import_module("torchft.local_sgd").DiLoCo(
            manager,
            parts,
            self.inner,
            outer,
            sync_every,
            pin_memory=False,
            fragment_sync_delay=fragment_sync_delay,
        )
        diloco.__enter__()  # it works through hooks on the inner optimizer, until the worker is killed
        self.manager = manager

    def epoch(self):
        return self.manager.current_step()
