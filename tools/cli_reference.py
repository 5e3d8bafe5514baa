"""Prints docs/reference/cli.md, which is made from the `--help` of the installed command."""

import os
import re
import subprocess
import sys
from collections.abc import Iterator

INTRODUCTION = """\
The Python package installs the `tensorkeep` command. So does `cargo install --path crates/tensorkeep-cli`.
This page has the same text as `--help`. [Command output](output.md) explains the listings and the JSON."""

# The headings of the general help that become sections, each with the names of its table's columns.
SECTIONS = {
    "Commands:": ("Commands", "Command", "What it does"),
    "Options:": ("General options", "Option", "Meaning"),
    "A REF names a checkpoint:": ("Refs", "Ref", "What it names"),
    "Environment variables:": ("Environment variables", "Variable", "Meaning"),
    "Exit status:": ("Exit status", "Status", "Meaning"),
}


def help_of(words: list[str]) -> list[str]:
    """The paragraphs of a command's help."""
    command = [sys.executable, "-m", "tensorkeep", *words, "--help"]
    done = subprocess.run(command, env=os.environ | {"NO_COLOR": "1"}, capture_output=True, text=True, check=True)
    return done.stdout.strip().split("\n\n")


def rows_of(paragraph: str) -> dict[str, str]:
    """A list in the help is a heading, and then indented lines with two columns."""
    return dict(re.findall(r"^ +(\S.*?)  +(\S.*)", paragraph, re.MULTILINE))


def commands_in(paragraphs: list[str]) -> list[str]:
    return [name for one in paragraphs if one.startswith("Commands:") for name in rows_of(one) if name != "help"]


def prose(text: str) -> str:
    """Puts options into code, where Markdown leaves their dashes alone."""
    return re.sub(r"`[^`]*`|(?<![\w-])(--[a-z-]+|\$\w+)", lambda found: f"`{found[1]}`" if found[1] else found[0], text)


def table(left: str, right: str, rows: dict[str, str]) -> str:
    lines = [(left, right), ("---", "---"), *((name, prose(text)) for name, text in rows.items())]
    return "\n".join(f"| {name} | {text} |" for name, text in lines)


def table_of(paragraph: str, left: str, right: str, words: list[str]) -> str:
    rows = {f"`{name}`": text for name, text in rows_of(paragraph).items()}
    if paragraph.startswith("Commands:"):
        rows = {f"[`{name}`](#{'-'.join([*words, name])})": rows[f"`{name}`"] for name in commands_in([paragraph])}
    return table(left, right, rows)


def usage(paragraph: str) -> str:
    return f"```text\n{paragraph.removeprefix('Usage: ')}\n```"


def command(words: list[str], general: list[str]) -> Iterator[str]:
    """Leaves out what the general help has said."""
    paragraphs = help_of(words)
    general_options = rows_of(next(one for one in general if one.startswith("Options:")))
    yield f"{'#' * (len(words) + 1)} {' '.join(words)}"
    yield f"{prose(paragraphs[0])}."
    for paragraph in (one for one in paragraphs[1:] if one not in general):
        heading, *lines = paragraph.splitlines()
        if heading.startswith("Usage:"):
            yield usage(paragraph)
        elif heading == "Examples:":
            yield "\n".join(["```shell", *map(str.strip, lines), "```"])
        elif heading == "Options:":
            if own := {f"`{name}`": text for name, text in rows_of(paragraph).items() if name not in general_options}:
                yield table("Option", "Meaning", own)
        elif heading in ("Arguments:", "Commands:"):
            yield table_of(paragraph, heading.removesuffix("s:"), "Meaning", words)
        elif rows_of(paragraph):
            yield prose(heading)
            yield table_of(paragraph, "Name", "Meaning", words)
        else:
            yield prose(paragraph)
    for name in commands_in(paragraphs):
        yield from command([*words, name], general)


def page() -> Iterator[str]:
    general = help_of([])
    yield "<!-- `make docs` generates this page from the help in crates/tensorkeep-cli. Edit that instead. -->"
    yield "# Command line"
    yield INTRODUCTION
    for paragraph in general[1:]:
        if section := SECTIONS.get(paragraph.splitlines()[0]):
            title, left, right = section
            yield f"## {title}"
            yield table_of(paragraph, left, right, [])
        else:
            yield usage(paragraph) if paragraph.startswith("Usage:") else prose(paragraph)
    for name in commands_in(general):
        yield from command([name], general)


if __name__ == "__main__":
    print("\n\n".join(page()))
