"""One node of a swarm: the ranks of a torchrun job train a small next-byte model as one peer.

    torchrun --standalone --nproc-per-node 4 examples/node.py --sharding hybrid

It prints an address. Give that to more nodes, of any kind and size, with `--initial-peers ADDRESS`. To be
reached from other machines, join through a `collabopt bootstrap` there.
"""

import argparse
import os
from datetime import timedelta
from pydoc_data.topics import topics

import torch
import torch.distributed as dist
from torch import nn
from torch.distributed.device_mesh import init_device_mesh
from torch.distributed.fsdp import fully_shard

import collabopt

CONTEXT, WIDTH, BATCH = 8, 256, 32


def build_model():
    torch.manual_seed(0)
    blocks = [nn.Sequential(nn.Linear(WIDTH, WIDTH), nn.GELU()) for _ in range(2)]
    return nn.Sequential(nn.Embedding(256, WIDTH // CONTEXT), nn.Flatten(), *blocks, nn.Linear(WIDTH, 256))


def distribute(model, sharding, device):
    """DDPOptimizer finds out from the model what was done here."""
    if sharding in ("ddp", "optimizer"):
        return nn.parallel.DistributedDataParallel(model)
    if sharding == "fsdp":
        mesh = init_device_mesh(device.type, (dist.get_world_size(),))
    else:
        shape = (2, dist.get_world_size() // 2)
        mesh = init_device_mesh(device.type, shape, mesh_dim_names=("replicate", "shard"))
    for block in model[2:-1]:
        fully_shard(block, mesh=mesh)
    return fully_shard(model, mesh=mesh)


def batches(device):
    text = torch.tensor(list("".join(topics.values()).encode())).unfold(0, CONTEXT + 1, 1)
    generator = torch.Generator()
    generator.seed()  # every rank of every node draws its own samples
    while True:
        rows = text[torch.randint(len(text), (BATCH,), generator=generator)].to(device)
        yield rows[:, :-1], rows[:, -1]


def main():
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawTextHelpFormatter)
    parser.add_argument("--sharding", choices=["ddp", "optimizer", "fsdp", "hybrid"], default="ddp")
    parser.add_argument("--initial-peers", nargs="*", default=[])
    parser.add_argument("--epochs", type=int, default=200)
    parser.add_argument("--save", help="where to write a checkpoint at the end")
    arguments = parser.parse_args()
    if "LOCAL_RANK" not in os.environ:
        parser.error("start this with torchrun")
    if arguments.sharding == "hybrid" and int(os.environ["WORLD_SIZE"]) % 2:
        parser.error("--sharding hybrid needs an even number of ranks")

    device = torch.device("cpu")
    if torch.cuda.is_available():
        torch.cuda.set_device(device := torch.device("cuda", int(os.environ["LOCAL_RANK"])))
    backend = "cpu:gloo,cuda:nccl" if device.type == "cuda" else "gloo"
    dist.init_process_group(backend, timeout=timedelta(minutes=2))
    model = distribute(build_model().to(device), arguments.sharding, device)

    peer = collabopt.Peer(arguments.initial_peers)  # only the leader's ever starts
    with collabopt.DDPOptimizer(
        model,
        torch.optim.AdamW(model.parameters(), lr=3e-3),
        peer=peer,
        run_id="next-byte",
        target_batch_size=256,
        batch_size_per_step=BATCH,
        max_grad_norm=1.0,
        shard_optimizer=arguments.sharding == "optimizer",
    ) as opt:
        if opt.is_leader:
            print("Join with --initial-peers", *peer.addresses[:1], flush=True)
        shown = None
        for inputs, targets in batches(device):
            loss = nn.functional.cross_entropy(model(inputs), targets)
            loss.backward()
            opt.step()
            opt.zero_grad()
            if opt.is_leader and opt.local_epoch // 10 != shown:
                shown = opt.local_epoch // 10
                print(f"epoch {opt.local_epoch}: loss {loss.item():.2f}", flush=True)
            if opt.local_epoch >= arguments.epochs:  # equal on all ranks after every step
                break
        if arguments.save:
            opt.save_checkpoint(arguments.save)  # every rank calls it, and the leader writes
    peer.shutdown()
    dist.barrier()
    dist.destroy_process_group()
    # Under FSDP, gloo's threads outlive their group, and can abort a process while Python shuts down.
    os._exit(0)


if __name__ == "__main__":
    main()
