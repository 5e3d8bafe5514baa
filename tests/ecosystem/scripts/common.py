"""What the scripts share. They print `training`, then `step N` after each step, and at the end `weights DIGEST`."""

import hashlib
import os
import sys
from urllib.parse import parse_qsl, urlparse

import torch
import torch.distributed as dist

EPOCHS, ROWS, BATCH, SAVE_STEPS = 4, 80, 4, 3


def _meet_in_a_file(url, **_):
    given = dict(parse_qsl(urlparse(url).query))
    rank, ranks = int(given.get("rank") or os.environ["RANK"]), int(given.get("world_size") or os.environ["WORLD_SIZE"])
    yield dist.FileStore(os.environ["GROUP_FILE"], ranks), rank, ranks


# Ranks would meet at a port that listens on every interface.
sys.modules["torch.distributed.rendezvous"]._rendezvous_handlers["env"] = _meet_in_a_file


def say(*words):
    if not dist.is_initialized() or dist.get_rank() == 0:
        sys.stdout.write(f"\n{' '.join(map(str, words))}\n")
        sys.stdout.flush()


def tokens(rows=ROWS):
    return torch.randint(2, 32, (rows, 8), generator=torch.Generator().manual_seed(1))


def say_weights(*states):
    digest = hashlib.sha256()
    assert all(states) or dist.get_rank() > 0, "there are no weights"
    for name, tensor in (item for state in states for item in sorted(state.items())):
        whole = tensor.full_tensor() if hasattr(tensor, "full_tensor") else tensor
        assert whole.numel() and whole.isfinite().all(), name
        digest.update(name.encode() + whole.detach().flatten().view(torch.uint8).numpy().tobytes())
    say("weights", digest.hexdigest())
