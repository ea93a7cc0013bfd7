"""Runs one function of a file as a rank: call.py FILE FUNCTION. Prints DONE if it returns."""

import os
import sys

import gloo_exit
import quickly

gloo_exit.wait_at_exit()
torch, dist = quickly.load("torch"), quickly.load("torch.distributed")
sys.path.insert(0, os.path.dirname(sys.argv[1]))
function = getattr(quickly.load(os.path.basename(sys.argv[1])[:-3]), sys.argv[2])
if not function.__name__.startswith("raw_"):
    dist.init_process_group("gloo")
function(int(os.environ["RANK"]))
if dist.is_initialized():
    if "INSTEP_SUPERVISOR" not in os.environ:  # the tap would see to this
        world = dist.group.WORLD
        quickly.load("instep.tap.groups").outlive(world, world._get_backend(torch.device("cpu")))
        del world
    dist.destroy_process_group()
os.write(1, b"DONE\n")
