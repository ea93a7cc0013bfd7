"""Importing torch is most of what a test costs, and the garbage collector is a third of that."""

import gc
import importlib


def load(module):
    gc.disable()
    loaded = importlib.import_module(module)
    gc.freeze()
    gc.enable()
    return loaded
