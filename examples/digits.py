"""Trains a small conv net on the UCI handwritten digits with stock DistributedDataParallel.

    instep run -n 2 examples/digits.py                 # an ordinary job: it does not import instep
    instep run -n 2 examples/digits.py --bug           # the same with a typical bug
    instep run -n 2 examples/digits.py --opt-level O2  # with instep's mixed precision

The data is by E. Alpaydin and C. Kaynak, as shipped with scikit-learn.
"""

import argparse

import torch
import torch.distributed as dist
from sklearn.datasets import load_digits
from torch import nn
from torch.nn.parallel import DistributedDataParallel
from torch.utils.data import DataLoader, DistributedSampler, TensorDataset
from tqdm import tqdm

HELD_OUT = 360


def load():
    pixels, labels = load_digits(return_X_y=True)
    order = torch.randperm(len(labels), generator=torch.Generator().manual_seed(0))
    images = torch.tensor(pixels / 16, dtype=torch.float32).view(-1, 1, 8, 8)[order]
    labels = torch.tensor(labels)[order]
    return TensorDataset(images[HELD_OUT:], labels[HELD_OUT:]), images[:HELD_OUT], labels[:HELD_OUT]


def build_net():
    return nn.Sequential(
        *(nn.Conv2d(1, 16, 3, padding=1), nn.BatchNorm2d(16), nn.ReLU()),
        *(nn.Conv2d(16, 32, 3, padding=1), nn.BatchNorm2d(32), nn.ReLU()),
        *(nn.MaxPool2d(2), nn.Flatten(), nn.Linear(32 * 4 * 4, 10)),
    )


def main():
    parser = argparse.ArgumentParser(description=__doc__.splitlines()[0])
    parser.add_argument("--epochs", type=int, default=8)
    parser.add_argument("--bug", action="store_true", help="average the loss on rank 0 alone")
    parser.add_argument("--opt-level", choices=["O0", "O1", "O2", "O3"])
    args = parser.parse_args()

    dist.init_process_group("gloo")
    rank, world_size = dist.get_rank(), dist.get_world_size()
    torch.manual_seed(0)
    train_set, test_images, test_labels = load()
    sampler = DistributedSampler(train_set)
    loader = DataLoader(train_set, batch_size=32, sampler=sampler)
    net = build_net()
    optimizer = torch.optim.SGD(net.parameters(), lr=0.02, momentum=0.9)
    if args.opt_level:
        from instep import amp

        net, optimizer = amp.initialize(net, optimizer, opt_level=args.opt_level, verbosity=0)
    model = DistributedDataParallel(net)

    progress = tqdm(total=args.epochs * len(loader), unit="step", disable=rank != 0)
    for epoch in range(args.epochs):
        sampler.set_epoch(epoch)
        for images, labels in loader:
            loss = nn.functional.cross_entropy(model(images), labels)
            optimizer.zero_grad()
            if args.opt_level:
                with amp.scale_loss(loss, optimizer) as scaled_loss:
                    scaled_loss.backward()
            else:
                loss.backward()
            optimizer.step()
            progress.update()
        total = loss.detach().clone()
        if not args.bug:
            dist.all_reduce(total)
        if rank == 0:
            if args.bug:
                dist.all_reduce(total)
            progress.set_postfix(loss=f"{total.item() / world_size:.3f}")
    progress.close()

    if rank == 0:
        with torch.no_grad():
            right = net.eval()(test_images).argmax(1) == test_labels
        print(f"accuracy on {HELD_OUT} held-out images: {right.float().mean():.1%}")
    dist.destroy_process_group()


if __name__ == "__main__":
    main()
