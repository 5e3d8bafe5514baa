"""Shows that the simulations can fail: runs one on a copy of the engine that lacks a safety rule, for each rule."""

import dataclasses
import os
import re
import shutil
import subprocess
import sys
import time
from pathlib import Path

ROOT = Path(__file__).parents[2]
SOURCE = Path("crates/tensorkeep/src")


@dataclasses.dataclass
class Mutant:
    without: str
    file: str
    old: str
    new: str
    harness: str = "interleavings"

    def applied_to(self, text):
        assert text.count(self.old) == 1, f"{self.file} no longer has {self.old!r} just once"
        return text.replace(self.old, self.new)


MUTANTS = [
    Mutant("1: a lost race is no commit", "log/append.rs", "return Ok(found == bytes)", "return Ok(true)"),
    Mutant("a save checks retirements", "save/mod.rs", "|| !names.is_disjoint(&catalog.retired)", ""),
    Mutant("clean-up spares what is named since", "gc/mod.rs", "pack.last_named >= survey.entries", "false"),
    Mutant("clean-up checks the copies that stay", "gc/mod.rs", "|| lost_a_home", ""),
    Mutant(
        "2: nobody deletes an unretired pack",
        "gc/mod.rs",
        "deletable.packs.iter().copied().filter(|name| !is_retired(name))",
        "deletable.packs.iter().copied().filter(|name| catalog.packs.contains_key(name))",
    ),
    Mutant(
        "3: an entry is read back",
        "log/append.rs",
        "Ok(Creation::Unknown(error)) => {",
        "Ok(Creation::Unknown(error)) => { if !key.is_empty() { return Ok(true); }",
    ),
    Mutant(
        "4: files are synced",
        "storage/directory.rs",
        'sync_file(&file).map_err(failed("sync", &self.target))?;',
        "",
        "power",
    ),
    Mutant(
        "4: new packs' names are synced",
        "storage/directory.rs",
        "directories.iter().try_for_each",
        "directories.iter().take(0).try_for_each",
        "power",
    ),
    Mutant(
        "4: an entry's name is synced",
        "storage/directory.rs",
        'sync_directory(parent(target)).map_err(failed("sync", parent(target)))?;',
        "",
        "power",
    ),
    Mutant("4: the entry before is synced", "ledger.rs", "log::sync(storage, before)?;", "", "power"),
    Mutant("4: a repair syncs the packs that it adopts", "repair/mod.rs", "context.storage.sync(PACKS)?;", "", "power"),
    Mutant(
        "5: nothing relies on a grace period",
        "save/mod.rs",
        "let names: HashSet<Id> = names.collect();",
        "let names: HashSet<Id> = names.filter(|name| self.context.index().covers(name)).collect();",
    ),
    Mutant("6: every byte is checked", "pack.rs", "checksum(stored) == self.checksum", "true", "damage"),
    Mutant("6: a load follows moved chunks", "load.rs", "== Some(retirements) || is_hopeless", "== None"),
    Mutant(
        "7: a chunk is checked before it is shared",
        "pack_cache.rs",
        "chunk.read(storage, self.name, buffer)?;",
        "",
        "damage",
    ),
    Mutant(
        "7: the copy that stays is checked",
        "gc/plan.rs",
        "split_damage(chunk.read(&*self.context.storage, name, &mut self.buffer))?.is_ok()",
        "true",
        "damage",
    ),
    Mutant(
        "8: a lost entry stops deletion",
        "catalog/mod.rs",
        "self.lost.as_ref().map_or(Ok(()),",
        "self.lost.as_ref().filter(|_| false).map_or(Ok(()),",
        "damage",
    ),
    Mutant("9: a base is needed", "gc/plan.rs", "needed.extend(bases.iter().map(|base| base.hash));", ""),
    Mutant("9: a base is not re-encoded", "compact/choice.rs", "choice.fix(base.hash);", ""),
    Mutant(
        "9: compaction spares what is named since",
        "gc/rewrite.rs",
        "Some(&now) == self.last_named.get(&name)",
        "now < u64::MAX",
        "rivals",
    ),
    Mutant(
        "9: saves share no difference",
        "save/reuse.rs",
        "pack.index.self_contained(hash)?",
        "pack.index.chunks.get(&hash)?",
    ),
    Mutant(
        "10: state belongs to one process",
        "process.rs",
        "(Some(value), None) if self.pid == std::process::id()",
        "(Some(value), None)",
        "forks",
    ),
]


def is_caught(mutant, copy):
    path = copy / SOURCE / mutant.file
    whole = path.read_text()
    path.write_text(mutant.applied_to(whole))
    command = ["cargo", "test", "--quiet", "-p", "tensorkeep", "--test", "simulation"]
    # In the checkout's own target directory, cargo would later take a mutant for a fresh build of the engine.
    options = {"cwd": copy, "env": os.environ | {"TENSORKEEP_SOAK": "1", "CARGO_TARGET_DIR": f"{copy}-target"}}
    try:
        built = subprocess.run([*command, "--no-run"], capture_output=True, text=True, **options)
        assert built.returncode == 0, built.stderr
        start = time.monotonic()
        done = subprocess.run([*command, mutant.harness], capture_output=True, text=True, **options)
    finally:
        path.write_text(whole)
    seed = re.search(r"seed \d+", done.stdout)
    verdict = f"fails at {seed[0] if seed else 'once'}" if done.returncode else "DOES NOT FAIL"
    print(f"without {mutant.without}: {mutant.harness} {verdict}, after {time.monotonic() - start:.0f} s", flush=True)
    return done.returncode != 0


def main(words):
    copy = ROOT / "build" / "mutants"
    shutil.rmtree(copy, ignore_errors=True)
    shutil.copytree(ROOT / "crates", copy / "crates", copy_function=shutil.copy)
    for name in ("Cargo.toml", "Cargo.lock"):
        shutil.copy(ROOT / name, copy)
    chosen = [mutant for mutant in MUTANTS if not words or any(word in mutant.without for word in words)]
    sys.exit([is_caught(mutant, copy) for mutant in chosen].count(False))


if __name__ == "__main__":
    main(sys.argv[1:])
