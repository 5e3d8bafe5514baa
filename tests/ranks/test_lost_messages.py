"""Gloo never fails a message that is partly sent when its connection closes, so tensorkeep must not wait for that."""

import os
import signal
import subprocess
import sys

import pytest

SCRIPT = """
import os, signal, sys, threading, time
from datetime import timedelta
import torch, torch.distributed as dist
import tensorkeep
from tensorkeep.ranks import gloo

rank, way = int(sys.argv[1]), sys.argv[2]
dist.init_process_group("gloo", store=dist.FileStore("meeting", 2), rank=rank, world_size=2)
dist.barrier()
if way == "message":
    gloo._TIMEOUT = timedelta(seconds=10)
group = gloo.GlooGroup(dist.group.WORLD, owner=dist)
other = group.calls.broadcast(b"%d" % os.getpid())
wrap = torch.frombuffer

def wrap_and_meddle(*arguments, **options):
    # Rank 0 says that it is ready for the bytes, and freezes. It is killed once they have filled the socket.
    if rank == 0:
        threading.Timer(0.5, os.kill, [os.getpid(), signal.SIGSTOP]).start()
    else:
        time.sleep(2)
        threading.Timer(1, os.kill, [int(other), signal.SIGKILL]).start()
    return wrap(*arguments, **options)

torch.frombuffer = wrap_and_meddle
if way == "close" and rank == 1:
    group.spawn(lambda: group.calls.gather(bytes(50 << 20)), is_daemon=True)
    time.sleep(4)
    group.close()
    print("closed")
else:
    try:
        group.calls.gather(bytes(50 << 20))
    except tensorkeep.TensorkeepError as error:
        print(error)
"""


@pytest.mark.ecosystem
@pytest.mark.parametrize(("way", "expected"), [("message", "rank 1 has lost contact with rank 0"), ("close", "closed")])
def test_a_rank_that_dies_in_the_middle_of_a_message_hangs_nobody(tmp_path, way, expected):
    options = {"cwd": tmp_path, "env": os.environ | {"GLOO_SOCKET_IFNAME": "lo"}, "stdout": subprocess.PIPE}
    ranks = [subprocess.Popen([sys.executable, "-c", SCRIPT, str(rank), way], **options) for rank in range(2)]
    try:
        printed, _ = ranks[1].communicate(timeout=90)
        assert expected in printed.decode()
        assert [rank.wait(10) for rank in ranks] == [-signal.SIGKILL, 0]
    finally:
        for rank in ranks:
            rank.kill()
            rank.communicate()
