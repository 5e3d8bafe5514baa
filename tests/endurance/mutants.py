"""Shows that the simulations can fail: runs one with a safety rule of the engine turned off, for each rule."""

import os
import re
import subprocess
import sys
import time
from pathlib import Path

ROOT = Path(__file__).parents[2]

# The harness that must notice, and the engine's fail points for it.
RULES = {
    "interleavings": [
        "lost-race",
        "read-back",
        "retire-before-delete",
        "no-grace-period",
        "save-checks-retirements",
        "gc-spares-newly-named",
        "gc-checks-remaining-packs",
        "follow-moved-chunks",
        "bases-are-needed",
        "bases-stay-self-contained",
        "share-no-difference",
    ],
    "power": ["sync-files", "sync-pack-names", "sync-entry-name", "sync-previous-entry", "sync-adopted-packs"],
    "damage": ["check-every-byte", "check-before-sharing", "check-remaining-copy", "lost-entry-stops-deletion"],
    "rivals": ["compaction-spares-newly-named"],
    "forks": ["state-per-process"],
    "purges": ["share-nothing-old"],
    "missing_log": ["missing-log-is-damage"],
}

COMMAND = ["cargo", "test", "--locked", "--package=tensorkeep", "--features=fail-points", "--test=simulation"]


def is_caught(rule, harness):
    environment = os.environ | {"TENSORKEEP_SOAK": "1", "TENSORKEEP_RULE_OFF": rule}
    start = time.monotonic()
    done = subprocess.run([*COMMAND, f"{harness}::"], cwd=ROOT, env=environment, capture_output=True, text=True)
    has_failed = "test result: FAILED" in done.stdout
    seed = re.search(r"seed \d+", done.stdout)
    verdict = f"fails at {seed[0] if seed else 'once'}" if has_failed else "DOES NOT FAIL"
    print(f"without {rule}: {harness} {verdict}, after {time.monotonic() - start:.0f} s", flush=True)
    return has_failed


def main(chosen):
    subprocess.run([*COMMAND, "--no-run"], cwd=ROOT, check=True)
    cases = [(rule, harness) for harness, rules in RULES.items() for rule in rules if not chosen or rule in chosen]
    sys.exit([is_caught(*case) for case in cases].count(False))


if __name__ == "__main__":
    main(sys.argv[1:])
