"""Data-parallel parts whose ranks agree on every decision that changes what they send."""

from instep.parallel.batch_norm import (
    SyncBatchNorm,
    convert_syncbn_model,
    create_syncbn_process_group,
)
from instep.parallel.data_parallel import DataParallel
from instep.parallel.distributed import DistributedDataParallel, Reducer

__all__ = [
    "DataParallel",
    "DistributedDataParallel",
    "Reducer",
    "SyncBatchNorm",
    "convert_syncbn_model",
    "create_syncbn_process_group",
]
