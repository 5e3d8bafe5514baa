"""Measures `from_pretrained` on a store beside the stock call on safetensors. Each load runs in a new process."""

import multiprocessing
import os
import statistics
import time
from pathlib import Path

import torch
from costs import status
from speed import _evict
from transformers import AutoModelForCausalLM, GPT2LMHeadModel
from transformers.utils import logging

from tensorkeep import Store
from tensorkeep.integrations.transformers import from_pretrained

logging.disable_progress_bar()


def checks(directory, rounds, model="distilbert/distilgpt2"):
    os.environ["TENSORKEEP_CACHE"] = str(directory / "cache")
    processes = multiprocessing.get_context("forkserver")
    processes.set_forkserver_preload([__name__])
    for dtype in torch.float32, torch.bfloat16:
        name = str(dtype).removeprefix("torch.")
        folder, store = directory / name, Store(directory / f"{name}-store")
        GPT2LMHeadModel.from_pretrained(model, dtype=dtype).save_pretrained(folder)
        store.import_path(folder, "model")
        results = {"stock": [], "ours": []}
        for _ in range(rounds):
            for kind, found in results.items():
                os.sync()
                _evict(folder if kind == "stock" else directory / f"{name}-store")
                with processes.Pool(1) as pool:
                    found.append(pool.apply(load, (folder, store if kind == "ours" else None)))
        assert results["ours"][0][2] == results["stock"][0][2]
        stock, ours = (statistics.median(seconds for seconds, *_ in found) for found in results.values())
        print(f"{name}: {ours:.2f} s, and {stock:.2f} s for the stock call\n")
        yield f"{name}: cold `from_pretrained` / the stock call", ours / stock, 1
        yield f"{name}: MB beyond the model", max(extra for _, extra, _ in results["ours"]), 256


def load(folder, store):
    """The stock call only maps its file, so the time runs until every weight has been in memory."""
    Path("/proc/self/clear_refs").write_text("5")
    before, began = status("VmRSS"), time.perf_counter()
    if store:
        model = from_pretrained(AutoModelForCausalLM, "model", store=store)
    else:
        model = AutoModelForCausalLM.from_pretrained(folder)
    with torch.no_grad():
        for weight in model.parameters():
            weight.view(-1)[::512].sum()
        seconds = time.perf_counter() - began
        extra = status("VmHWM") - before - sum(weight.nbytes for weight in model.parameters())
        return seconds, extra / 1e6, model(torch.tensor([[1, 2, 3]])).logits[0, -1, :100].tolist()
