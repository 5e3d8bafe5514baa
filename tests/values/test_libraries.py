"""No array library is needed, or imported before a value calls for it."""

import subprocess
import sys

import torch


def without(*names):
    """Code after which importing these fails, as if they were not installed."""
    return f"import sys; sys.modules.update(dict.fromkeys({names}))"


def test_plain_values_import_no_framework(python):
    done = python("""
        import sys, tensorkeep
        store = tensorkeep.Store()
        store.load(store.save({"a": [1, b"x" * 10**6]}, "run"))
        print(sys.modules.keys() & {"torch", "numpy", "jax", "ml_dtypes"})
    """)
    assert done.stdout == "set()\n"


def test_with_no_framework_installed(python, store):
    store.save({"w": torch.ones(2), "step": 3}, "tensors")
    done = python(
        without("torch", "numpy", "jax", "ml_dtypes"),
        """
        import tensorkeep
        state = {"n": 1}
        with tensorkeep.Checkpointer("store", "run", state={"state": state}) as ckpt:
            ckpt.save(1).result()
            state["n"] = 2
            ckpt.restore()
        print(state, ckpt.store.load("tensors", keys=["step"]))
        ckpt.store.load("tensors")
        """,
        status=1,
    )
    assert done.stdout == "{'n': 1} {'step': 3}\n"
    assert "Unsupported: w needs numpy, which is not installed" in done.stderr


def test_with_torch_but_no_numpy(python):
    done = python(
        without("numpy", "jax", "ml_dtypes"),
        """
        import tensorkeep, torch
        x = torch.arange(4, dtype=torch.bfloat16).view(2, 2).t()
        with tensorkeep.Checkpointer("store", "run", state={"x": x}) as ckpt:
            ckpt.save(1).result()
            x.zero_()
            ckpt.restore()
        print(x.tolist(), ckpt.store.load(ckpt.store.save(x, "copy")).tolist())
        """,
    )
    assert done.stdout == "[[0.0, 2.0], [1.0, 3.0]] [[0.0, 2.0], [1.0, 3.0]]\n"


def test_without_torch_its_tensors_load_as_arrays(python, store):
    store.save([torch.ones(1, dtype=torch.bfloat16), torch.nn.Parameter(torch.arange(4.0).view(2, 2).t())], "run")
    code = "import tensorkeep; print([(x.dtype.name, x.tolist()) for x in tensorkeep.Store('store').load('run')])"
    assert python(without("torch"), code).stdout == "[('bfloat16', [1.0]), ('float32', [[0.0, 2.0], [1.0, 3.0]])]\n"


def test_the_stub_matches_the_engine(tmp_path):
    # Following the package's imports would type-check all of torch and JAX.
    (tmp_path / "mypy.ini").write_text("[mypy]\nfollow_imports = skip\nignore_errors = True\n")
    (tmp_path / "allowed").write_text("tensorkeep._engine.__all__  # PyO3 adds it.\n")
    options = ["--mypy-config-file", "mypy.ini", "--allowlist", "allowed", "--ignore-unused-allowlist"]
    command = [sys.executable, "-m", "mypy.stubtest", *options, "tensorkeep._engine"]
    done = subprocess.run(command, cwd=tmp_path, capture_output=True, text=True)
    assert done.returncode == 0, done.stdout + done.stderr
