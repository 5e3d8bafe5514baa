"""Installs the package in every way, in clean environments outside the checkout, with each Python that is given."""

import os
import subprocess
import sys
import tempfile
from pathlib import Path

ROOT = Path(__file__).parent.parent.absolute()
TOOLS = Path(sys.executable).parent
OLDEST_TORCH = "torch==2.6.0"
TESTS_WITH_IT = ["batches", "checkpointer", "keeping", "resuming", "store"]


def run(*command):
    print("$", *command, flush=True)
    subprocess.run(command, check=True)


def try_out(python, package, *others):
    """Returns the environment's Python."""
    directory = Path(tempfile.mkdtemp(dir="."), "venv").absolute()
    run(python, "-m", "venv", directory)
    python = directory / "bin" / "python"
    run(python, "-m", "pip", "install", "--quiet", "--disable-pip-version-check", package)
    if others:
        run(TOOLS / "uv", "pip", "install", "--quiet", "--python", python, *others)
    run(python, ROOT / "tests" / "smoke.py")
    return python


def main(first, *later):
    [wheel] = ROOT.glob("build/wheel/*.whl")
    # What is checked is that the sources are complete, and an unoptimised build shows that sooner.
    os.environ |= {"MATURIN_PEP517_ARGS": "--profile dev", "CARGO_TARGET_DIR": str(ROOT / "build" / "packages")}
    with tempfile.TemporaryDirectory() as name:
        os.chdir(ROOT)
        run(TOOLS / "maturin", "sdist", "--out", name)
        os.chdir(name)
        for python in (first, *later):
            try_out(python, wheel)
            try_out(python, wheel, "torch")
        try_out(first, *Path(name).glob("*.tar.gz"))
        try_out([first, *later][-1], f"git+{ROOT.as_uri()}")
        run(
            "cargo",
            "install",
            "--quiet",
            "--locked",
            "--debug",
            "--root",
            name,
            "--path",
            ROOT / "crates/tensorkeep-cli",
        )
        run("bin/tensorkeep", "--version")
        oldest = try_out(
            first, wheel, OLDEST_TORCH, "numpy", "pytest-timeout", "pytest-xdist", "hypothesis", "torchdata", "jax"
        )
        run(oldest, "-m", "pytest", "-q", "-n", "auto", *(ROOT / "tests" / one for one in TESTS_WITH_IT))


if __name__ == "__main__":
    main(*sys.argv[1:])
