"""Prints docs/reference/api.md, which is made from the package's signatures and docstrings."""

import textwrap
from collections.abc import Iterator
from pathlib import Path

import griffe

SOURCE = Path(__file__).parent.parent / "python"

# Each group has its names, and the pages that explain how they behave.
GROUPS = {
    "Training loops": (
        "Checkpointer Keep Batches Callback Global Pending Restored",
        "[Saving and resuming](resuming.md), [Which checkpoints stay](keeping.md)",
    ),
    "Trainers": (
        "integrations.transformers.attach integrations.transformers.from_pretrained "
        "integrations.lightning.CheckpointIO integrations.accelerate.checkpointer "
        "integrations.dcp.Writer integrations.dcp.Reader",
        "[Trainers](trainers.md), [Lightning](lightning.md), [Serving](serving.md), [Many ranks](ranks.md)",
    ),
    "Stores": ("Store", "[Stores](store.md), [Values](values.md), [Files](files.md), [Models](models.md)"),
    "Tracking": ("track TrackedRun origin add_hook Event", "[Tracking](tracking.md), [Hooks](hooks.md)"),
    "Records": ("Checkpoint Run Attempt ModelVersion Report Repaired Placeholder", "[Glossary](glossary.md)"),
    "Errors": (
        "TensorkeepError NotFound Damaged Mismatch Unsupported Conflict RunTakenOver StorageError Preempted",
        "[Troubleshooting](../guides/troubleshooting.md)",
    ),
}

Item = griffe.Object | griffe.Alias


def package() -> Item:
    """Reads the source and imports nothing, so no framework needs to be installed."""
    return griffe.load("tensorkeep", search_paths=[SOURCE], allow_inspection=False)


def members(item: Item, kind: str) -> list[Item]:
    if not item.is_class:
        return []
    # The methods of an integration's class are for its library to call.
    if kind == "function" and ".integrations." in item.path:
        return []
    found = [one for one in item.members.values() if one.kind.value == kind and not one.name.startswith("_")]
    return [one for one in found if one.docstring]


def sections(item: Item) -> list[griffe.DocstringSection]:
    return item.docstring.parse("google", warnings=False)


def example(item: Item) -> str | None:
    return next((section.value.description for section in sections(item) if section.title == "Example"), None)


def parameters(item: Item) -> list[str]:
    shown = []
    for one in (one for one in item.parameters if one.name != "self"):
        if one.kind is griffe.ParameterKind.keyword_only and "*" not in shown:
            shown.append("*")
        stars = "**" if one.kind is griffe.ParameterKind.var_keyword else ""
        default = "" if stars or one.default is None else str(one.default)
        if default.startswith("_"):
            default = str(item.module[default].value)
        shown.append(f"{stars}{one.name}: {one.annotation}{default and f' = {default}'}".replace("'", '"'))
    return shown


def signature(name: str, item: Item) -> str:
    shown, end = parameters(item), ")" if item.is_class else f") -> {item.returns}"
    line = f"{name}({', '.join(shown)}{end}"
    if len(line) <= 88:
        return line
    return f"{name}(\n" + "".join(f"    {one},\n" for one in shown) + end


def table(head: list[str], rows: list[list[str]]) -> str:
    lines = [head, ["---"] * len(head), *rows]
    return "\n".join(f"| {' | '.join(' '.join(cell.split()) for cell in line)} |" for line in lines)


def field(item: Item) -> list[str]:
    # A bar would end the cell, even in code.
    kinds = str(item.annotation).replace("'", '"').split(" | ")
    return [f"`{item.name}`", " or ".join(f"`{kind}`" for kind in kinds), item.docstring.value]


def docstring(item: Item) -> Iterator[str]:
    for section in sections(item):
        if section.kind is griffe.DocstringSectionKind.parameters:
            yield table(["Argument", "Meaning"], [[f"`{one.name}`", one.description] for one in section.value])
        elif section.title == "Example":
            yield f"```py\n{textwrap.dedent(section.value.description)}\n```"
        else:
            yield section.value


def entry(name: str, item: Item, level: int) -> Iterator[str]:
    yield f"{'#' * level} {name}"
    # Only the classes that a user creates describe their arguments.
    if item.is_function or "Args:" in item.docstring.value:
        yield f"```py\n{signature(name, item)}\n```"
    yield from docstring(item)
    if item.module.name == "errors":
        yield f"It inherits from {' and '.join(f'`{base}`' for base in item.bases)}."
    if fields := members(item, "attribute"):
        yield table(["Attribute", "Type", "Meaning"], [field(one) for one in fields])
    for method in members(item, "function"):
        yield from entry(f"{name}.{method.name}", method, level + 1)


def page() -> Iterator[str]:
    root = package()
    yield "<!-- `make docs` generates this page from the docstrings. Edit those instead. -->"
    yield "# Python API"
    yield from docstring(root)
    links = {
        title: ", ".join(f"[`{name.rpartition('.')[2]}`](#{name.replace('.', '').lower()})" for name in names.split())
        for title, (names, _) in GROUPS.items()
    }
    yield table(["Topic", "Names"], [list(row) for row in links.items()])
    for title, (names, pages) in GROUPS.items():
        yield f"## {title}"
        yield f"See also: {pages}."
        for name in names.split():
            yield from entry(name, root[name], 3)


if __name__ == "__main__":
    print("\n\n".join(page()))
