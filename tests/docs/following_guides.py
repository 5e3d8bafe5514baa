"""Follows a guide as a reader would."""

import os
import re
import subprocess
import sys
from pathlib import Path

GUIDES = Path(__file__).parents[2] / "docs/guides"


def outline(line):
    """A line of output, without what depends on the machine or the time: ids, numbers and the width of columns."""
    line = re.sub(r"\b[0-9a-f]{8,}\b|\d[\d.]*", "#", line.replace(", last of its period", ""))
    return " ".join(line.split())


def follow(guide, statuses=None):
    """Does what the page says, and returns a list of (command, output).

    A `python` block is saved under the name in its first line, or is run if it has none. Each line of an `sh` block is
    run, and must exit with 0 or with the status that `statuses` gives for a part of it. A `text` block is the output
    of the block before. Other blocks are fragments, or need a real cloud.
    """
    environment = os.environ | {"PATH": f"{Path(sys.executable).parent}{os.pathsep}{os.environ['PATH']}"}
    done, printed = [], ""

    def run(command, arguments):
        options = {"stdout": subprocess.PIPE, "stderr": subprocess.STDOUT, "text": True, "env": environment}
        process = subprocess.run(arguments, **options)
        expected = next((status for part, status in (statuses or {}).items() if part in command), 0)
        assert process.returncode == expected, f"{command}\n{process.stdout}"
        done.append((command, process.stdout))
        return process.stdout

    page = (GUIDES / guide).read_text()
    for language, code in re.findall(r"^```(\w*)\n(.*?)^```", page, re.MULTILINE | re.DOTALL):
        if language == "python" and (name := re.match(r"# (\w+\.py)\n", code)):
            Path(name[1]).write_text(code)
        elif language == "python":
            printed = run(code, [sys.executable, "-c", code])
        elif language == "sh":
            printed = ""
            for line in code.splitlines():
                if variable := re.fullmatch(r"export (\w+)=(\S+)", line):
                    environment[variable[1]] = variable[2]
                elif line != "tensorkeep ui":  # It serves until Ctrl-C, and has tests of its own.
                    printed += run(line, ["bash", "-c", f"{line}\nexit $?"])
        elif language == "text":
            lines = set(map(outline, printed.splitlines()))
            for line in code.splitlines():
                assert line == "..." or outline(line) in lines, f"{line}\nis not in\n{printed}"
    return done


def outputs(done, part):
    return [output for command, output in done if part in command]
