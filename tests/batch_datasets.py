"""Datasets for the tests of `Batches`, importable by spawned workers, and the programs that those tests run."""

import json
import multiprocessing
import os
import random
import signal
import sys
import time

import numpy as np
import torch
from torch.utils.data import DataLoader, Dataset, IterableDataset, get_worker_info

import tensorkeep


def draws():
    # An odd number of normals leaves one cached in Python's and NumPy's streams.
    return [random.gauss(0, 1), np.random.randn(), torch.randn(()).item()]


def sample(index):
    return torch.tensor([index, *draws()], dtype=torch.float64)


class Noisy(Dataset):
    def __init__(self, length=10):
        self.length = length
        self.fetched = []

    def __len__(self):
        return self.length

    def __getitem__(self, index):
        self.fetched.append(index)
        return sample(index)


class Stream(IterableDataset):
    """Split between workers, and without a length."""

    def __init__(self):
        self.epoch = 0

    def set_epoch(self, epoch):
        self.epoch = epoch

    def __iter__(self):
        info = get_worker_info()
        for index in range(info.id, 10, info.num_workers) if info else range(10):
            yield sample(100 * self.epoch + index)


class Cursor(IterableDataset):
    """Has a state of its own, which after an epoch either is rewound or still points at the end."""

    def __init__(self, rewinds=True):
        self.rewinds = rewinds
        self.position = self.start = self.read = 0

    def __iter__(self):
        self.position, self.start = self.start, 0
        while self.position < 10:
            self.position += 1
            self.read += 1
            yield self.position - 1
        if self.rewinds:
            self.position = 0

    def state_dict(self):
        return {"position": self.position}

    def load_state_dict(self, state):
        self.position = self.start = state["position"]


class Slow(Noisy):
    def __getitem__(self, index):
        if index >= 3:
            time.sleep(600)
        return sample(index)


class SignalsWhenUnpickled(Noisy):
    def __setstate__(self, state):
        vars(self).update(state)
        signal_own_group()


def noisy_loader(**options):
    return DataLoader(Noisy(), batch_size=3, shuffle=True, **options)


def take(batches, count):
    return [next(batches).tolist() for _ in range(count)]


def signal_own_group():
    assert os.getpgrp() == os.getsid(0) == int(os.environ["LEADER"]), "needs a session of its own"
    os.killpg(0, signal.SIGTERM)
    os.killpg(0, signal.SIGUSR1)


def report(value):
    print(json.dumps(value), flush=True)


def report_workers():
    report([child.pid for child in multiprocessing.active_children()])


def resume(cases):
    """Reports the batches that follow each state."""
    for state, options in json.loads(cases):
        batches = tensorkeep.Batches(noisy_loader(**options))
        batches.load_state_dict(state)
        report(take(batches, 6))


def signalled(method):
    """Signals its own group while workers start and while they run, then exits with them alive."""
    os.environ["LEADER"] = str(os.getpid())
    seen = set()
    for number in (signal.SIGTERM, signal.SIGUSR1):
        signal.signal(number, lambda number, _: seen.add(number))
    if method == "fork":
        os.register_at_fork(after_in_child=signal_own_group)
    options = {"num_workers": 2, "persistent_workers": True, "multiprocessing_context": method}
    torch.manual_seed(0)
    batches = tensorkeep.Batches(DataLoader(SignalsWhenUnpickled(), batch_size=3, shuffle=True, **options))
    taken = take(batches, 2)
    signal_own_group()
    report(taken + take(batches, 8))
    report(sorted(seen))
    report_workers()
    return batches


def stuck():
    """Waits for a line of input while its workers are in the middle of a fetch."""
    batches = tensorkeep.Batches(DataLoader(Slow(), batch_size=3, num_workers=2))
    next(batches)
    report_workers()
    input()
    return batches


if __name__ == "__main__":
    # Any exit that waits for one of torch's timeouts now hangs, and fails its test.
    torch.utils.data._utils.MP_STATUS_CHECK_INTERVAL = 600
    alive_at_exit = globals()[sys.argv[1]](*sys.argv[2:])
