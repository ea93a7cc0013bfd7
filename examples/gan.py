"""A GAN with a gradient penalty, under O2, instep's DistributedDataParallel and synced batch norm.

    instep run -n 2 examples/gan.py

The generator learns to draw points around (2, -1).
"""

import torch
import torch.distributed as dist
from instep import amp, parallel
from torch import nn

CENTRE = torch.tensor([2.0, -1.0])


def build(inputs, outputs, norm):
    return nn.Sequential(nn.Linear(inputs, 32), norm(32), nn.LeakyReLU(0.2), nn.Linear(32, outputs))


def main():
    dist.init_process_group("gloo")
    torch.manual_seed(dist.get_rank())
    nets = [
        parallel.convert_syncbn_model(net)
        for net in (build(4, 2, nn.BatchNorm1d), build(2, 1, nn.Identity))
    ]
    optimizers = [
        torch.optim.Adam(net.parameters(), lr, (0.0, 0.9))
        for net, lr in zip(nets, (3e-3, 2e-2), strict=True)
    ]
    nets, optimizers = amp.initialize(nets, optimizers, opt_level="O2", num_losses=2, verbosity=0)
    generator, critic = map(parallel.DistributedDataParallel, nets)

    def learn(loss, index):
        optimizers[index].zero_grad()
        with amp.scale_loss(loss, optimizers[index], loss_id=index) as scaled_loss:
            scaled_loss.backward()
        optimizers[index].step()

    for _ in range(300):
        real = CENTRE + 0.3 * torch.randn(32, 2)
        with torch.no_grad():
            fake = generator(torch.randn(32, 4))
        between = real.lerp(fake, torch.rand(32, 1)).requires_grad_()
        (slope,) = torch.autograd.grad(critic(between).sum(), between, create_graph=True)
        learn(
            (slope.norm(dim=1) - 1).relu().square().mean()
            + critic(fake).mean()
            - critic(real).mean(),
            1,
        )
        learn(-critic(generator(torch.randn(32, 4))).mean(), 0)

    if dist.get_rank() == 0:
        with torch.no_grad():
            drawn = generator.eval()(torch.randn(1000, 4))
        print(f"distance from the target's centre: {(drawn.mean(0) - CENTRE).norm():.2f}")
    dist.destroy_process_group()


if __name__ == "__main__":
    main()
