"""A rank that shares the first GPU with other NCCL ranks.

NCCL allows that only if each seems to be on a host of its own. It is good for tests, and not for speed.
"""

import os
import sys

from trainer import main as rank


def main(words: list[str]) -> int:
    os.environ.update(
        NCCL_HOSTID=f"host{os.environ.get('RANK', 0)}",
        NCCL_SOCKET_IFNAME="lo",
        GLOO_SOCKET_IFNAME="lo",
        NCCL_IB_DISABLE="1",
        LOCAL_RANK="0",
        LOCAL_WORLD_SIZE="1",
    )
    return rank.main(words)


if __name__ == "__main__":
    rank.leave(main(sys.argv[1:]))
