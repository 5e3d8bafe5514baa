"""Installs what `make dist` built, and the sources, in clean environments outside the checkout, and tries each."""

import argparse
import os
import re
import shutil
import subprocess
import sys
import tempfile
from pathlib import Path

from elftools.elf.elffile import ELFFile

ROOT = Path(__file__).parent.parent.absolute()
TESTS = ROOT / "tests"
TOOLS = Path(sys.executable).parent
OLDEST_TORCH = "torch==2.6.0"
TESTS_WITH_IT = ["batches", "checkpointer", "keeping", "resuming", "store"]
LIBRARIES_IN_THEM = ["bitsandbytes", "boto3", "datasets", "jax", "keras", "peft", "torchdata", "torchmetrics"]
PYTEST = ["hypothesis", "pytest-timeout", "pytest-xdist"]
GLIBC = (2, 28)
GRACE_PAGE = 64 << 10

LIST_CHECKPOINTS = """
import sys, tensorkeep
store = tensorkeep.Store(sys.argv[1])
[run] = store.runs()
assert store.verify().ok and store.history(run.name)["value"] and store.get(run.name).size
print([(one.step, one.id) for one in store.checkpoints(run.name)])
"""


def run(*command, **options):
    print("$", *command, flush=True)
    return subprocess.run(command, check=True, text=True, **options).stdout


def program(name):
    if not (path := shutil.which(name)):
        raise argparse.ArgumentTypeError(f"{name} was not found")
    return Path(path).absolute()


def new_folder():
    return Path(tempfile.mkdtemp(dir=".")).absolute()


def wheel_for(machine):
    """auditwheel works out from the symbols which glibc the wheel needs, whatever its name says."""
    [wheel] = ROOT.glob(f"dist/*-abi3-manylinux_{GLIBC[0]}_{GLIBC[1]}_{machine}.whl")
    report = " ".join(run(TOOLS / "auditwheel", "show", wheel, stdout=subprocess.PIPE).split())
    tag = re.search(rf'consistent with the following platform tag: "manylinux_(\d+)_(\d+)_{machine}"', report)
    assert tag and (int(tag[1]), int(tag[2])) <= GLIBC, report
    return wheel


class Environment:
    """A new virtual environment with the package, as pip installs it."""

    def __init__(self, python, package):
        self.folder = new_folder()
        self.python = self.folder / "bin" / "python"
        run(python, "-m", "venv", "--without-pip", self.folder)
        run(python, "-m", "pip", "--python", self.python, "install", "--quiet", "--no-cache-dir", package)

    def add(self, *packages):
        """uv links the files from its cache, which matters for torch."""
        run(TOOLS / "uv", "pip", "install", "--quiet", "--python", self.python, *packages)

    def run(self, *arguments, **options):
        return run(self.python, *arguments, **options)


def try_out(environment, torch="torch"):
    environment.run(TESTS / "smoke.py")
    environment.add(torch)
    environment.run(TESTS / "smoke.py")
    try_the_readme(environment)
    return environment


def try_the_readme(environment):
    """The second start must find the first one's work done, and so save nothing."""
    blocks = re.findall(r"^```python\n(.*?)^```", (ROOT / "README.md").read_text(), re.MULTILINE | re.DOTALL)
    folder, saved = new_folder(), []
    (folder / "train.py").write_text(next(block for block in blocks if "Checkpointer(" in block))
    for _ in range(2):
        environment.run("train.py", cwd=folder)
        [marker] = folder.glob("*/tensorkeep.json")
        saved.append(environment.run("-c", LIST_CHECKPOINTS, marker.parent, stdout=subprocess.PIPE))
    assert saved[0] == saved[1], saved


def try_arm(arm, x86):
    # The emulator has only 4 kB pages, so this is all that can be checked of larger ones.
    [engine] = arm.folder.glob("lib/*/site-packages/tensorkeep/_engine*.so")
    with engine.open("rb") as file:
        assert min(segment["p_align"] for segment in ELFFile(file).iter_segments("PT_LOAD")) >= GRACE_PAGE
    for environment in (arm, x86):
        environment.add("numpy", "ml-dtypes")
    for writer, reader in [(x86, arm), (arm, x86)]:
        folder = new_folder()
        writer.run(TESTS / "exchange.py", "write", folder)
        reader.run(TESTS / "exchange.py", "read", folder)


def try_the_sources(first, last):
    # What is checked is that the sources are complete, and an unoptimised build shows that sooner.
    os.environ |= {"MATURIN_PEP517_ARGS": "--profile dev", "CARGO_TARGET_DIR": str(ROOT / "build" / "sources")}
    os.environ["CARGO_INCREMENTAL"] = "0"
    # An sdist's files have old dates, so cargo would take the crates of an earlier run for fresh.
    crates = [f"--package={crate.name}" for crate in ROOT.glob("crates/*")]
    run("cargo", "clean", "--quiet", *crates, cwd=ROOT)
    [sdist] = ROOT.glob("dist/*.tar.gz")
    try_out(Environment(first, sdist))
    try_out(Environment(last, f"git+{ROOT.as_uri()}"))
    folder = new_folder()
    command_line = ROOT / "crates/tensorkeep-cli"
    run("cargo", "install", "--quiet", "--locked", "--debug", "--root", folder, "--path", command_line)
    run(folder / "bin/tensorkeep", "--version")


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("pythons", type=program, nargs="+", help="the oldest first")
    parser.add_argument("--arm-python", type=program, required=True)
    options = parser.parse_args()
    first, last = options.pythons[0], options.pythons[-1]
    wheel, arm_wheel = wheel_for("x86_64"), wheel_for("aarch64")
    os.environ.pop("PYTHONPATH", None)
    os.environ["PIP_DISABLE_PIP_VERSION_CHECK"] = "1"
    with tempfile.TemporaryDirectory() as name:
        os.chdir(name)
        for python in options.pythons:
            try_out(Environment(python, wheel))
        oldest = try_out(Environment(first, wheel), OLDEST_TORCH)
        # Later versions of torch for ARM bring gigabytes of CUDA.
        arm = try_out(Environment(options.arm_python, arm_wheel), OLDEST_TORCH)
        try_arm(arm, oldest)
        try_the_sources(first, last)
        oldest.add(OLDEST_TORCH, *PYTEST, *LIBRARIES_IN_THEM)
        oldest.run("-m", "pytest", "-q", "-n", "auto", *(TESTS / one for one in TESTS_WITH_IT))


if __name__ == "__main__":
    main()
