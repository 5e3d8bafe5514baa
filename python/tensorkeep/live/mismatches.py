"""How a checkpoint differs from the registered objects."""

from dataclasses import dataclass, field


@dataclass
class Mismatches:
    lines: list[tuple[str, str]] = field(default_factory=list)
    """Each difference: its path, and what it is."""
    missing: list[str] = field(default_factory=list)
    unexpected: list[str] = field(default_factory=list)
    hint: str = ""
    """The way out, where `strict=False` would give a wrong result."""
    _objects: int = 0
    _module_entries: int = 0
    _loaded_module_entries: int = 0

    def lack(self, path: str, why: str) -> None:
        """Something here gets nothing from the checkpoint."""
        self.lines.append((path, why))
        self.missing.append(path)

    def leave(self, path: str, why: str) -> None:
        """Something in the checkpoint has no place here."""
        self.lines.append((path, why))
        self.unexpected.append(path)

    def count_object(self) -> None:
        self._objects += 1

    def count_module(self, entries: int, loaded: int) -> None:
        self._objects += 1
        self._module_entries += entries
        self._loaded_module_entries += loaded

    def add(self, other: "Mismatches") -> None:
        for name, value in vars(other).items():
            setattr(self, name, (self.hint or value) if name == "hint" else getattr(self, name) + value)

    def nothing_fits(self) -> bool:
        """A scheduler that fits is no excuse for a model of which nothing does."""
        return not (self._loaded_module_entries if self._module_entries else self._objects)

    def describe(self) -> str:
        return "".join(f"\n  {path}: {why}" for path, why in self.lines)
