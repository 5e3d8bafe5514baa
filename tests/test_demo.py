import subprocess
import sys
from pathlib import Path


def test_the_demo_is_killed_in_a_save_and_ends_bit_identical(tmp_path):
    demo = Path(__file__).parent.parent / "examples" / "demo.py"
    output = subprocess.run(
        [sys.executable, demo, tmp_path / "store"], capture_output=True, text=True, check=True
    ).stdout
    assert "SIGKILL" in output
    assert "resumed at step" in output
    assert "bit-identical" in output
