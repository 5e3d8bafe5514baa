"""Random calls of the public API, beside plain dictionaries that say what each must do."""

import dataclasses
import shutil
import tempfile

import numpy as np
import pytest
from hypothesis import settings
from hypothesis import strategies as st
from hypothesis.stateful import Bundle, RuleBasedStateMachine, invariant, multiple, rule
from soak import share

from tensorkeep import Checkpointer, Conflict, Keep, NotFound, Store

pytestmark = pytest.mark.timeout(share(300, 3600))

RUNS, VERSIONS = st.sampled_from("ab"), st.tuples(st.integers(0, 3), st.integers(0, 3))


def state_of(versions):
    """Few different chunks, and similar ones, so that they are shared and compacted."""
    noise = np.random.default_rng(0).integers(1 << 30, size=(2, 300))
    return {"w": [noise[slot] + version for slot, version in enumerate(versions)]}


@dataclasses.dataclass
class Known:
    run: str
    step: int
    versions: tuple
    name: str | None = None
    held: bool = True
    pinned: bool = False
    tags: list = dataclasses.field(default_factory=list)


class Machine(RuleBasedStateMachine):
    ids = Bundle("ids")

    def __init__(self):
        super().__init__()
        self.directory = tempfile.mkdtemp()
        self.reopen()
        self.known = {}  # Oldest first.
        self.registered, self.archived = [], set()
        self.known[self.store.save(state_of((0, 0)), "other", step=0).id] = Known("other", 0, (0, 0))

    def teardown(self):
        shutil.rmtree(self.directory)

    def line(self, run):
        return [id for id, one in self.known.items() if one.run == run and one.held]

    def is_protected(self, id):
        return self.known[id].pinned or any(
            one == id and at not in self.archived for at, one in enumerate(self.registered)
        )

    @rule()
    def reopen(self):
        self.store = Store(f"{self.directory}/store")

    @rule(target=ids, run=RUNS, step=st.integers(0, 3), versions=VERSIONS, name=st.sampled_from([None, None, "final"]))
    def save(self, run, step, versions, name):
        id = self.store.save(state_of(versions), run, step=step, name=name).id
        self.known[id] = Known(run, step, versions, name)
        return id

    @rule(target=ids, run=RUNS, steps=st.lists(VERSIONS, min_size=1, max_size=3), last=st.integers(1, 3))
    def train(self, run, steps, last):
        live, saved = {"w": []}, []
        with Checkpointer(self.store, run, state=live, keep=Keep(last=last), rng=False) as ckpt:
            restored = ckpt.restore()
            assert self.line(run)[-1:] == ([restored.checkpoint.id] if restored else [])
            if restored:
                np.testing.assert_equal(live, state_of(self.known[restored.checkpoint.id].versions))
            for versions in steps:
                live["w"][:] = state_of(versions)["w"]
                saved.append(ckpt.save(ckpt.step + 1).result().id)
                self.known[saved[-1]] = Known(run, ckpt.step, versions)
                named = [id for id in self.line(run) if self.known[id].name][-1:]
                for id in self.line(run)[:-last]:
                    self.known[id].held = self.is_protected(id) or id in named
        return multiple(*saved)

    def if_held(self, id, call):
        if self.known[id].held:
            return call(id)
        with pytest.raises(NotFound):
            call(id)

    @rule(id=ids)
    def remove(self, id):
        if self.is_protected(id):
            with pytest.raises(Conflict):
                self.store.remove(id)
        else:
            self.if_held(id, self.store.remove)
            self.known[id].held = False

    @rule(id=ids, pinned=st.booleans())
    def pin(self, id, pinned):
        if self.if_held(id, lambda id: self.store.pin(id, pinned)):
            self.known[id].pinned = pinned

    @rule(id=ids)
    def rewind(self, id):
        if self.if_held(id, self.store.rewind):
            self.known[id] = self.known.pop(id)

    @rule(id=ids, tags=st.lists(st.sampled_from("xy"), unique=True))
    def annotate(self, id, tags):
        self.store.annotate(id, tags=tags)
        self.known[id].tags = tags

    @rule(id=ids)
    def register(self, id):
        if version := self.if_held(id, lambda id: self.store.register(id, "model")):
            self.registered.append(id)
            assert version.version == len(self.registered)

    @rule(choice=st.integers(0, 9))
    def archive(self, choice):
        if self.registered:
            self.archived.add(choice % len(self.registered))
            self.store.archive(f"model:{choice % len(self.registered) + 1}")

    @rule(id=ids)
    def push_and_export(self, id):
        other = Store(f"{self.directory}/other")
        if self.if_held(id, lambda id: self.store.push(id, other)):
            with np.load(other.export(id, f"{self.directory}/out.npz")) as arrays:
                np.testing.assert_equal(list(arrays.values()), state_of(self.known[id].versions)["w"])

    @rule(upkeep=st.sampled_from([Store.gc, Store.compact, Store.repair]))
    def look_after(self, upkeep):
        upkeep(self.store)
        assert self.store.verify().ok

    @invariant()
    def the_records_agree(self):
        found = [
            (one.id, one.run, one.step, one.name, one.held, one.pinned, one.tags)
            for one in self.store.checkpoints(dropped=True)
        ]
        assert found[::-1] == [
            (id, one.run, one.step, one.name, one.held, one.pinned, one.tags) for id, one in self.known.items()
        ]

    @invariant()
    def each_ref_loads_the_right_values(self):
        refs = {f"model:{at + 1}": id for at, id in enumerate(self.registered) if at not in self.archived}
        for id, one in self.known.items():
            if one.held:
                np.testing.assert_equal(self.store.load(id), state_of(one.versions))
                refs |= dict.fromkeys(
                    [one.run, f"{one.run}@{one.step}", id[:12], *([f"{one.run}/final"] if one.name else [])], id
                )
        assert {ref: self.store.get(ref).id for ref in refs} == refs


TestAgainstADictionary = Machine.TestCase
TestAgainstADictionary.settings = settings(
    max_examples=share(15, 500), stateful_step_count=30, deadline=None, derandomize=True, database=None
)
