"""Three peers train a CNN with BatchNorm on Fashion-MNIST, and then one plain process on as many samples.

    sudo apt install dataset-fashion-mnist  # or give --data, a folder with the data set's four .gz files
    python examples/fashion_mnist.py

Each peer is a process with its own part of the training images. On other machines, `train_peer` would be the
same, with the address that `collabopt bootstrap` prints.
"""

import argparse
import gzip
import itertools
import multiprocessing
from concurrent.futures import ProcessPoolExecutor, as_completed
from functools import partial
from pathlib import Path

import numpy as np
import torch
from torch import nn
from torch.optim.lr_scheduler import OneCycleLR

import collabopt

BATCH, PEAK_RATE = 64, 5e-3


def load(folder, split):
    def read(name, header):
        data = gzip.decompress((folder / f"{split}-{name}-ubyte.gz").read_bytes())
        return torch.tensor(np.frombuffer(data, np.uint8, offset=header))

    return read("images-idx3", 16).view(-1, 1, 28, 28), read("labels-idx1", 8).long()


def batches(images, labels, size):
    while True:
        for chosen in torch.randperm(len(images))[len(images) % size :].split(size):
            yield images[chosen] / 255, labels[chosen]


def build_model():
    def block(inputs, outputs):
        convolution = nn.Conv2d(inputs, outputs, 3, padding=1, bias=False)
        return nn.Sequential(convolution, nn.MaxPool2d(2), nn.BatchNorm2d(outputs), nn.ReLU())

    head = nn.Sequential(nn.Flatten(), nn.Linear(32 * 7 * 7, 64), nn.ReLU(), nn.Linear(64, 10))
    return nn.Sequential(block(1, 16), block(16, 32), head).to(memory_format=torch.channels_last)


@torch.no_grad()
def accuracy(model, folder):
    images, labels = load(folder, "t10k")
    guesses = torch.cat([model.eval()(part / 255).argmax(dim=1) for part in images.split(250)])
    return (guesses == labels).double().mean().item()


def train_peer(addresses, index, args):
    torch.set_num_threads(1)  # the peers share this machine's cores
    torch.manual_seed(args.seed * args.peers + index)
    images, labels = (whole[index :: args.peers] for whole in load(args.data, "train"))
    model = build_model()
    with collabopt.CollaborativeOptimizer(
        model,
        torch.optim.AdamW(model.parameters()),
        peer=collabopt.Peer(addresses),
        run_id="fashion-mnist",
        target_batch_size=BATCH * args.peers,
        batch_size_per_step=BATCH,
        min_peers=args.peers,
        scheduler=partial(OneCycleLR, max_lr=PEAK_RATE, total_steps=args.rounds),
    ) as opt:
        for inputs, targets in batches(images, labels, BATCH):
            nn.functional.cross_entropy(model(inputs), targets).backward()
            opt.step()
            opt.zero_grad()
            if opt.local_epoch >= args.rounds:
                break
    samples = opt.state_dict()["samples"]
    return samples, f"peer {index}: {accuracy(model, args.data):.2%} after {samples} samples"


def train_alone(samples, args):
    torch.manual_seed(args.seed * args.peers)
    # Batches under way when the target is met still count, so the rounds were larger than the target.
    size, model = round(samples / args.rounds), build_model()
    opt = torch.optim.AdamW(model.parameters())
    scheduler = OneCycleLR(opt, max_lr=PEAK_RATE, total_steps=args.rounds)
    for inputs, targets in itertools.islice(batches(*load(args.data, "train"), size), args.rounds):
        nn.functional.cross_entropy(model(inputs), targets).backward()
        opt.step()
        opt.zero_grad()
        scheduler.step()
    return f"one process: {accuracy(model, args.data):.2%} after {size * args.rounds} samples"


def main():
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawTextHelpFormatter)
    parser.add_argument("--data", type=Path, default=Path("/usr/share/datasets/fashion-mnist"))
    parser.add_argument("--peers", type=int, default=3)
    parser.add_argument("--rounds", type=int, default=800)
    parser.add_argument("--seed", type=int, default=0)
    args = parser.parse_args()
    if not (args.data / "train-images-idx3-ubyte.gz").exists():
        parser.error(f"{args.data} has no Fashion-MNIST. Install dataset-fashion-mnist, or give --data.")
    if args.peers < 1 or args.rounds < 4:
        parser.error("It takes at least one peer and four rounds.")

    spawn = multiprocessing.get_context("spawn")
    with collabopt.Peer() as bootstrap, ProcessPoolExecutor(args.peers, spawn) as pool:
        peers = [pool.submit(train_peer, bootstrap.addresses, index, args) for index in range(args.peers)]
        try:
            for peer in as_completed(peers):
                samples, outcome = peer.result()
                print(outcome, flush=True)
        except BaseException:
            for process in multiprocessing.active_children():  # they would wait for the missing peer
                process.terminate()
            raise
    print(train_alone(samples, args))


if __name__ == "__main__":
    main()
