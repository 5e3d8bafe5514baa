import shlex
import subprocess
import sys
from pathlib import Path

import tensorkeep


def test_the_demo_is_killed_in_a_save_and_ends_bit_identical(tmp_path):
    demo = Path(__file__).parent.parent / "examples" / "demo.py"
    output = subprocess.run(
        [sys.executable, demo, tmp_path / "store"], capture_output=True, text=True, check=True
    ).stdout
    assert "SIGKILL" in output
    assert "resumed at step" in output
    assert "bit-identical" in output
    assert shlex.split(output.splitlines()[-1])[1:] == ["--store", str(tmp_path / "store"), "ui"]
    store = tensorkeep.Store(tmp_path / "store")
    assert store.get("digits:prod").id in store.get("mirrored").parents
