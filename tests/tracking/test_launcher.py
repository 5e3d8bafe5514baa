import json
import os
import shlex
import subprocess
import sys
import venv
from pathlib import Path

import joblib
import pytest

PYTHON = shlex.quote(sys.executable)
SAVE = "import joblib; joblib.dump([1], 'model.joblib')\n"


def script(code, name="train.py"):
    Path(name).write_text(code)
    return sys.executable, name


def test_records_and_summarises(launch, store):
    joblib.dump([0], "base-model.joblib")
    done = launch("--", *script("import joblib; joblib.load('base-model.joblib')\n" + SAVE))
    run = store.run("train")
    [base], [saved], [attempt] = run.inputs, run.outputs, run.attempts
    assert (run.status, saved.parents, attempt.command) == ("finished", [base.id], [sys.executable, "train.py"])
    heading, loaded_line, saved_line = done.stderr.splitlines()
    assert (done.stdout, heading) == ("", 'tensorkeep: run "train" finished, with 1 input and 1 output')
    assert loaded_line.split()[:3] == ["loaded", "train/base-model.joblib", f"({base.id[:8]})"]
    assert saved_line.split()[0::5] == ["saved", saved.path]


def test_arguments_streams_and_status_pass_through(launch, store):
    words = ["--name", "x", "--store", "--json", "--", "", "a b", "--help", "\udcff"]
    code = "import sys; print(ascii(sys.argv[1:]), input()); print('own', file=sys.stderr); sys.exit(7)"
    done = launch("--name", "mine", *script(code), *words, stdin="typed\n", status=7)
    assert done.stdout == f"{words!a} typed\n"
    assert done.stderr.splitlines() == ["own", 'tensorkeep: run "mine" failed, with 0 inputs and 0 outputs']
    assert store.run("mine").status == "failed"


def test_children_in_other_directories(launch, store):
    os.mkdir("sub")
    script(SAVE)
    done = launch("--json", "--", "sh", "-c", f"{PYTHON} train.py && cd sub && {PYTHON} ../train.py")
    summary = json.loads(done.stderr)
    assert [os.path.relpath(one["path"]) for one in summary["outputs"]] == ["model.joblib", "sub/model.joblib"]
    assert (summary["run"], len(store.run("train").attempts)) == ("train", 1)


def test_torchrun(launch, store):
    script(
        "import joblib, os\n"
        "rank = os.environ['RANK']\n"
        "joblib.dump([rank], f'model-{rank}.joblib')\n"
        "joblib.dump([1], f'model.{rank}.tmp') and os.replace(f'model.{rank}.tmp', f'done-{rank}.joblib')\n"
    )
    # A file for the rendezvous, so that nothing listens.
    meeting = ["--rdzv-backend=c10d", "--rdzv-conf=store_type=file", "--rdzv-endpoint=meet", "--local-addr=127.0.0.1"]
    torchrun = [sys.executable, "-m", "torch.distributed.run", "--nproc-per-node=2", *meeting]
    launch("--", *torchrun, "train.py", TORCH_DISABLE_SHARE_RDZV_TCP_STORE="1")
    [run] = store.runs()
    assert (run.name, len(run.attempts)) == ("train", 1)
    assert sorted(one.name for one in run.outputs) == [f"{kind}-{n}.joblib" for kind in ("done", "model") for n in "01"]


def test_processes_that_save_the_same_file_make_one_record(launch, store):
    script(SAVE)
    launch("--", "sh", "-c", f"{PYTHON} train.py; {PYTHON} train.py")
    assert len(store.checkpoints(dropped=True)) == 1


@pytest.mark.parametrize("own", ["", "import tensorkeep; tensorkeep.track('own', config={'lr': 1})\n"])
def test_input(launch, store, own):
    joblib.dump(["prod"], "a.joblib")
    [prod] = store.import_path("a.joblib", "base", name="a=b")
    command = script(own + "import joblib; print(joblib.load('epoch=3.joblib'))\n" + SAVE)
    done = launch("--input", "epoch=3.joblib=base/a=b", "--", *command)
    assert done.stdout == "['prod']\n"
    assert done.stderr.startswith('tensorkeep: run "train" finished, with 1 input and 1 output')
    assert store.get("own" if own else "train").parents == [prod.id]
    assert "never loaded" in launch("--input", "other.pt=base", "--", *script("")).stderr


@pytest.mark.parametrize(
    ("words", "status", "message"),
    [
        (["--input", "a.pt"], 2, "is not PATH=REF"),
        (["--input", "a.pt=chat:prod"], 1, "error: "),
        (["--name", "a/b"], 2, "has a meaning in refs"),
    ],
)
def test_mistakes_start_nothing(launch, store, words, status, message):
    assert message in launch(*words, "--", "touch", "started", status=status).stderr
    assert not os.path.exists("started")
    assert not os.path.exists(store.location)


def test_command_that_cannot_run(launch, store):
    assert 'cannot run "no-such-program"' in launch("no-such-program", status=127).stderr
    script("")
    assert "hint: give the program first" in launch("./train.py", status=126).stderr
    assert [run.status for run in store.runs()] == ["failed", "failed"]


def test_unreachable_store_only_warns(launch, store):
    Path(store.location).touch()
    assert "warning: " in launch(*script(SAVE)).stderr
    assert joblib.load("model.joblib") == [1]


def test_secrets_are_not_stored(launch, store):
    script("")
    launch(sys.executable, "train.py", "--hf-token", "hush", "--data=https://me:hush@127.0.0.1/a?sig=hush")
    launch("sh", "-c", f"API_KEY=hush {PYTHON} train.py")
    [run] = store.runs()
    assert run.name == "train"
    assert [attempt.command[2:] for attempt in run.attempts] == [
        ["--hf-token", "***", "--data=https://***@127.0.0.1/a?***"],
        ["API_KEY=***"],
    ]


@pytest.mark.parametrize("ending", ["", "raise ValueError"])
def test_own_sitecustomize_still_runs(launch, store, ending):
    os.mkdir("site")
    script(
        f"import sys; sys.stderr.write('customised ' * (sys.orig_argv[1] == 'train.py'))\n{ending}",
        "site/sitecustomize.py",
    )
    path = os.pathsep.join(filter(None, [os.path.abspath("site"), os.environ.get("PYTHONPATH")]))
    assert launch(*script(SAVE), PYTHONPATH=path).stderr.count("customised") == 1
    assert store.get("train").name == "model.joblib"


def test_python_without_the_package(launch):
    venv.create("bare", symlinks=True)
    done = launch(
        "sh", "-c", "export PYTHONPATH=${PYTHONPATH%%:*}; bare/bin/python -c 'print(1)'; bare/bin/python -c 0"
    )
    assert done.stdout == "1\n"
    assert done.stderr.count("bare/bin/python is not tracked, and --input and --resume do nothing for it") == 1
    assert "No module named 'tensorkeep'" in done.stderr
    assert "hint: install the Python package" in done.stderr


def test_lost_pythonpath_is_reported(launch):
    assert "no Python process was tracked" in launch("env", "PYTHONPATH=src", *script("")).stderr


@pytest.mark.ecosystem
def test_lineage_example(store):
    example = Path(__file__).parents[2] / "examples" / "lineage"
    # The commands are found where this Python is, whether or not its environment is active.
    Path("bin").mkdir()
    for name, words in {"python": PYTHON, "tensorkeep": f"{PYTHON} -m tensorkeep"}.items():
        Path("bin", name).write_text(f'#!/bin/sh\nexec {words} "$@"\n')
        Path("bin", name).chmod(0o755)
    variables = {"PATH": os.path.abspath("bin") + os.pathsep + os.environ["PATH"], "TENSORKEEP_STORE": store.location}
    printed = subprocess.check_output(["sh", example / "run.sh"], env=os.environ | variables, text=True)
    base, tuned = store.get("pretrain/base"), store.get("finetune/tuned")
    assert (tuned.parents, tuned.framework, store.run("evaluate").inputs) == ([base.id], "sklearn", [tuned])
    accuracy, lineage = printed.split("\n", 1)
    assert float(accuracy.split()[-1]) > 0.8
    assert lineage.startswith("finetune/tuned.joblib")
    assert "Loaded by evaluate." in lineage
    assert "pretrain/base.joblib" in lineage
    assert not any("tensorkeep" in path.read_text() for path in example.glob("*.py"))
