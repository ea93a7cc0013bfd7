"""Hosts a job's TCPStore outside its ranks, on the listening socket that is descriptor 3.

Arguments: the address and port, then the ids of the supervisor and the ranks. The supervisor ends
this process; if the supervisor is killed, it ends by itself once the ranks have.
"""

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


def main() -> None:
    address, port, *processes = sys.argv[1:]
    warnings.simplefilter("ignore")  # the ranks print the same ones
    from torch.distributed import TCPStore

    store = TCPStore(address, int(port), is_master=True, wait_for_workers=False, master_listen_fd=3)
    while any(map(_is_alive, processes)):
        time.sleep(1)
    del store
    os._exit(0)


if __name__ == "__main__":
    main()
