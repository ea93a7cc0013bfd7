"""Hosts a job's TCPStore outside its ranks, on the listening socket that is descriptor 3.

Arguments: the address and port, then the ids of processes. Unless the supervisor ends it first, it
ends once those have, and the ranks of other hosts have disconnected or had five minutes to.
"""

import gc
import os
import sys
import time
import warnings


def _is_alive(process: str) -> bool:
    try:
        with open(f"/proc/{process}/stat", "rb") as stat:
            return stat.read().rpartition(b")")[2].split()[0] != b"Z"
    except (OSError, IndexError):
        return False


def _connections(port: int) -> int:
    count = 0
    for table in filter(os.path.exists, ("/proc/net/tcp", "/proc/net/tcp6")):
        with open(table) as lines:
            rows = (line.split() for line in lines)
            count += sum(row[1].endswith(f":{port:04X}") and row[3] == "01" for row in rows)
    return count


def main() -> None:
    address, port, *processes = sys.argv[1:]
    warnings.simplefilter("ignore")  # the ranks print the same ones
    gc.disable()  # the ranks may be waiting, and this makes the import quicker
    import torch
    from torch.distributed import TCPStore

    store = TCPStore(
        address,
        int(port),
        is_master=True,
        wait_for_workers=False,
        master_listen_fd=3,
        use_libuv=torch.__version__ >= "2.8",  # before, only the older server takes a descriptor
    )
    while any(map(_is_alive, processes)):
        time.sleep(0.25)
    deadline = time.monotonic() + 300
    while _connections(int(port)) > 1 and time.monotonic() < deadline:  # one is the store's own
        time.sleep(0.25)
    del store
    os._exit(0)


if __name__ == "__main__":
    main()
