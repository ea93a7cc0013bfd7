"""Trains in two outermost loops, one after the other. A rank is killed in the second."""

import os
import signal

import gloo_exit
import instep
import torch
import torch.distributed as dist

gloo_exit.wait_at_exit()
dist.init_process_group("gloo")
model = torch.nn.parallel.DistributedDataParallel(torch.nn.Linear(4, 1))
optimizer = torch.optim.SGD(model.parameters(), lr=0.1)
is_doomed = os.environ["TORCHELASTIC_RESTART_COUNT"] == "0" and dist.get_rank() == 1
for phase in ("first", "second"):
    for step in instep.resumable(range(3), model=model, optimizer=optimizer):
        if is_doomed and (phase, step) == ("second", 1):
            os.kill(os.getpid(), signal.SIGKILL)
        model(torch.rand(2, 4)).sum().backward()
        optimizer.step()
        print(f"{phase} {step}\n", end="")
dist.destroy_process_group()
