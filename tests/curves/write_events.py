"""Writes `events/` with TensorBoard itself, so that the tests of importing do not need it installed."""

import math
import shutil
from pathlib import Path

import torch
from torch.utils.tensorboard import SummaryWriter

EVENTS = Path(__file__).with_name("events")


def write(directory, steps, mark, time, more=lambda writer: None):
    with SummaryWriter(EVENTS / directory) as writer:
        more(writer)
        for step in steps:
            writer.add_scalar("loss", step + mark, step, walltime=time + step)
    [file] = (EVENTS / directory).iterdir()
    file.rename(file.with_name(f"events.out.tfevents.{time}.host"))


def other_kinds(writer):
    for step, value in enumerate([0.1, math.nan, -math.inf], 1):
        writer.add_scalar("double", value, step, walltime=1000 + step, new_style=True, double_precision=True)
    writer.add_scalar("tensor", 0.5, 1, walltime=1001, new_style=True)
    writer.add_histogram("histogram", torch.arange(3.0), 1, bins=2)
    writer.add_text("text", "no number")
    writer.add_tensor("one element", torch.ones(1), 1)


if __name__ == "__main__":
    shutil.rmtree(EVENTS, ignore_errors=True)
    write("resumed/first", range(1, 31), 0, 1000, other_kinds)
    write("resumed/second", range(21, 26), 0.5, 2000)
    write("split/train", range(1, 4), 0, 1000)
    write("split/validation", range(1, 4), 0.5, 1000)
