"""Skips for what only some releases of torch can do."""

import pytest
import torch

SHOWS_REDUCE_OP = any(
    schema.name == "op" and "ReduceOp" in str(schema)
    for schema in torch._C._jit_get_custom_class_schemas()
)

serves_reductions = pytest.mark.skipif(
    not SHOWS_REDUCE_OP,
    reason="this torch hides the reduce op, so reductions stay on Gloo",
)
