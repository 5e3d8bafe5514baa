import contextlib
import io
import os
import warnings
from pathlib import Path

import pytest
import torch
from torch import load as early_load
from torch import save as early_save

import tensorkeep


@pytest.mark.parametrize("by_keyword", [False, True])
@pytest.mark.parametrize("kind", ["str", "path", "file"])
def test_save_and_load(track, files_of, kind, by_keyword):
    def target(mode):
        return (
            open("net.pt", mode)
            if kind == "file"
            else contextlib.nullcontext({"str": str, "path": Path}[kind]("net.pt"))
        )

    state = {"model": torch.nn.Linear(2, 2).state_dict(), "step": 7}
    with target("wb") as f:
        torch.save(state, f)
    untracked = files_of("net.pt")
    os.remove("net.pt")

    run = track()
    with target("wb") as f:
        assert (torch.save(f=f, obj=state) if by_keyword else torch.save(state, f)) is None
    with target("rb") as f:
        loaded = torch.load(f=f) if by_keyword else torch.load(f)

    [saved] = run.outputs
    assert (saved.name, saved.framework, saved.step) == ("net.pt", "torch", 7)
    assert files_of(saved) == files_of("net.pt") == untracked
    assert torch.equal(loaded["model"]["weight"], state["model"]["weight"])
    assert run.inputs == [saved]
    assert tensorkeep.origin(loaded) == tensorkeep.origin(loaded["model"]) == saved


def test_names_imported_before_tracking_began(run):
    early_save(torch.nn.Linear(2, 2).state_dict(), "a.pt")
    early_load("a.pt")
    assert [one.name for one in run.outputs] == [one.name for one in run.inputs] == ["a.pt"]


def test_data_is_not_recorded(run):
    torch.save({"image": torch.ones(2), "weight": torch.ones(1)}, "sample.pt")
    torch.load("sample.pt")
    assert run.outputs == run.inputs == []


@pytest.mark.parametrize(
    "call",
    [
        lambda: torch.save(torch.nn.Linear(1, 1), "absent/model.pt"),
        lambda: torch.save({"state_dict": lambda: 0}, "model.pt"),
        lambda: torch.save(torch.nn.Linear(1, 1), 3.5),
        lambda: torch.save(torch.nn.Linear(1, 1)),
        lambda: torch.save(torch.nn.Linear(1, 1), "model.pt", f="other.pt"),
        lambda: torch.load("absent-model.pt"),
        lambda: torch.load(io.BytesIO(b"")),
    ],
)
def test_errors_are_as_untracked(track, call):
    with pytest.raises(Exception) as untracked:
        call()
    run = track()
    with pytest.raises(untracked.type) as tracked:
        call()
    assert str(tracked.value).splitlines()[:1] == str(untracked.value).splitlines()[:1]
    assert run.outputs == run.inputs == []


def test_exported_program(run, files_of):
    torch.export.save(torch.export.export(torch.nn.Linear(2, 2), (torch.ones(2),)), "net.pt2")
    program = torch.export.load("net.pt2")
    [saved] = run.outputs
    assert (saved.framework, files_of(saved)) == ("torch", files_of("net.pt2"))
    assert run.inputs == [saved] == [tensorkeep.origin(program)]


@pytest.mark.skipif(not hasattr(torch.jit, "script"), reason="this torch has no TorchScript")
def test_torchscript(run):
    with warnings.catch_warnings(action="ignore"):
        script = torch.jit.script(torch.nn.Linear(2, 2))
        torch.jit.save(script, "a.pt")
        script.save("b.pt")
        loaded = torch.jit.load("b.pt")
    assert [one.name for one in run.outputs] == ["a.pt", "b.pt"]
    assert tensorkeep.origin(loaded) == run.outputs[1]


@pytest.mark.parametrize("options", [{}, {"model_dir": "cache", "file_name": "other.pt"}])
def test_download_is_recorded_with_its_url(track, served, options):
    directory, url = served
    torch.save(torch.nn.Linear(2, 2).state_dict(), directory / "net.pt")
    run = track()
    state = torch.hub.load_state_dict_from_url(f"{url}/net.pt?token=secret", progress=False, **options)
    [loaded] = run.inputs
    assert (loaded.path, loaded.size) == (f"{url}/net.pt", (directory / "net.pt").stat().st_size)
    assert tensorkeep.origin(state) == loaded


def test_inputs_replace_a_download(track, served):
    url, net = f"{served[1]}/absent.pt", torch.nn.Linear(2, 2)
    track("first")
    torch.save(net.state_dict(), "net.pt")
    track("second", inputs={url: "first"})
    assert torch.equal(torch.hub.load_state_dict_from_url(url)["weight"], net.weight)
