"""Plans the restore of a torch module. Its own `load_state_dict` is the judge of what fits it."""

import collections
import contextlib
import logging
import sys
from collections.abc import Iterator
from typing import TYPE_CHECKING, Any

from ..errors import Unsupported
from ..state import libraries
from ..state.decode import Decoder, Deferred
from ..state.nodes import holds_tensors, join, plain, tags_around
from . import adapters, deepspeed, fsdp1, modules, sharding
from .handles import is_a

if TYPE_CHECKING:
    from .dry_run import Outcome
    from .merge import Merger

log = logging.getLogger("tensorkeep")

WEIGHTS_KEYS = ("state_dict", "model_state_dict", "model", "model_state", "module", "net", "weights", "params")
"""What scripts call the weights in a checkpoint that holds more, most usual first."""


def plan(module: Any, node: Any, path: str, merger: "Merger") -> Deferred | None:
    """`None` if its state is not a dict of names, and so has no meaning to us."""
    live, gathers = modules.state_dict(module)
    if not isinstance(live, dict):
        return None
    if type(plain(node)) is not dict:
        return merger.refuse(module, path, "saved as something other than a module")
    return _ModuleLoad(module, live, gathers, path, merger).plan(node)


class _ModuleLoad:
    def __init__(self, module: Any, live: Any, gathers: bool, path: str, merger: "Merger") -> None:
        self._gathers = gathers
        self._module, self._live, self._path, self._merger = module, live, path, merger
        self._unwrap = modules.unwrapper(module)
        self._keys = {self._unwrap(key): key for key in live}
        """The module's key for each name. Names have no wrappers in them."""
        self._saved: dict[Any, Any] = {}
        """The saved nodes, by the module's keys."""
        self._versions: Any = None

    def plan(self, node: Any) -> Deferred:
        merger, is_own = self._merger, "state" in tags_around(node)
        if not is_own:
            node = self._find_weights(node)
            with self._unpartitioned():
                later = adapters.plan_peft_adapter(self._module, plain(node), self._live, self._path, merger)
            if later:
                return self._unpartitioned()(later)
        saved = plain(node) if is_own else _without_foreign_wrappers(plain(node), self._keys)
        if not is_own:
            saved = _with_ties(saved, {name: self._live[key] for name, key in self._keys.items()})
        wrap = modules.wrapper(self._module)
        self._saved = {self._keys.get(name) or wrap(name): item for name, item in saved.items()}
        has_old_versions = self._note_versions(node, is_own)
        merger.find_counterparts(plain(node), self._path, lambda: modules.state_of(self._module))

        misfits = {key: why for key in self._live if key in self._saved and (why := self._misfit(key))}
        missing = [key for key in self._live if key not in self._saved]
        unexpected = [key for key in self._saved if key not in self._live]
        outcome = None
        if misfits or missing or unexpected or has_old_versions or not is_own:
            outcome, misfits = self._ask_module(misfits)
        if outcome:
            # A module may write entries that it never reads.
            missing = [key for key in outcome.missing if key in self._live and key not in misfits]
            unexpected = [key for key in outcome.unexpected if key not in self._live]
            merger.new_shapes |= outcome.new_shapes
            merger.renamed |= {self._where(old): self._where(new) for old, new in outcome.renamed.items()}
            self._warn_of_unwritten(outcome, missing)
        self._report(misfits | dict.fromkeys(missing, "not in the checkpoint"), unexpected)
        keys = [key for key in self._saved if key not in misfits and key not in unexpected]
        loaded = {key for key in keys if key in self._live} | (outcome.written if outcome and keys else set())
        merger.mismatches.count_module(len(self._live), len(loaded))
        entries = {key: self._plan_entry(key, outcome) for key in keys}
        return lambda: self._load(entries)

    @contextlib.contextmanager
    def _unpartitioned(self) -> Iterator[None]:
        """For code that calls `state_dict` itself, and would get empty tensors under ZeRO stage 3."""
        is_needed = deepspeed.has_partitions(self._module)
        with sharding.whole_parameters(self._module, gathers=False) if is_needed else contextlib.nullcontext():
            yield

    def _where(self, key: Any) -> str:
        return join(self._path, self._unwrap(key) if isinstance(key, str) else key)

    def _find_weights(self, node: Any) -> Any:
        """Steps into a `state_dict` key, or its like, that is around the weights."""
        entries = plain(node)
        if any(name in self._keys for name in _without_foreign_wrappers(entries, self._keys)):
            return node
        inner = {name: item for name, item in entries.items() if type(plain(item)) is dict and holds_tensors(item)}
        usual = [name for name in WEIGHTS_KEYS if name in inner]
        fitting = usual or [name for name, item in inner.items() if not self._keys.keys().isdisjoint(plain(item))]
        return self._find_weights(inner[fitting[0]]) if usual or len(fitting) == 1 else node

    def _note_versions(self, node: Any, is_own: bool) -> bool:
        """Returns whether any layer was saved in another version than it has now."""
        attributes = tags_around(node).get("ordered_dict", {}).get("attributes", {})
        saved = self._merger.plan(attributes, self._path)().get("_metadata")
        own = getattr(self._live, "_metadata", {})
        # Layers take a file without versions for an old one, as they do under torch.
        if saved is None and not is_own:
            return False
        saved = saved or {}
        self._versions = {key: saved.get(self._unwrap(key), version) for key, version in own.items()}
        return bool(self._versions != own)

    def _misfit(self, key: str) -> str | None:
        here, node = self._live[key], self._saved[key]
        if not is_a(here, "torch", "Tensor") or modules.is_lazy(here) or adapters.is_quantization_state(key):
            return None
        if node is None:
            return "saved before it had a value"
        if here.is_meta:
            return "on the meta device here, where it can hold no values"
        stored = self._merger.describe_node(node)
        if stored and stored[1] != tuple(here.shape) and not _may_resize(self._module, key):
            return f"saved {stored[1]}, here {tuple(here.shape)}"
        return None

    def _ask_module(self, misfits: dict[str, str]) -> "tuple[Outcome | None, dict[str, str]]":
        """What a dry run says, and the misfits that stand after it."""
        from .dry_run import dry_run, has_own_loading

        # A dry run of a sharded module would have to gather it.
        is_flat = sharding.has_fsdp1(self._module) or deepspeed.has_partitions(self._module)
        if is_flat or any(map(libraries.is_dtensor, self._live.values())):
            return None, misfits
        is_scalar = (self._merger.describe_node(self._saved[key]) or ("", ()) for key in misfits)
        if not (has_own_loading(self._module) or any(shape == (1,) for _, shape in is_scalar)):
            return None, misfits
        state = self._stand_ins()
        lasting = {key: why for key, why in misfits.items() if not why.startswith("saved (")}
        for left_out in [lasting, misfits] if misfits != lasting else [misfits]:
            given = self._with_versions({key: item for key, item in state.items() if key not in left_out})
            if outcome := dry_run(self._module, given):
                return outcome, left_out
        return None, misfits

    def _warn_of_unwritten(self, outcome: "Outcome", missing: list[str]) -> None:
        """The module may accept a state dict that lacks parameters, and they then keep their initial values."""
        names = (modules.without_hidden_steps(name) for name, _ in self._module.named_parameters())
        lacking = [name for name in names if name in self._live and name not in self._saved and name not in missing]
        if lacking := [name for name in lacking if name not in outcome.written and not outcome.new_shapes]:
            warning = "%s is not in the checkpoint, which the module accepts; %d parameters stay as they are"
            self._merger.afterwards.append(lambda: log.warning(warning, self._where(lacking[0]), len(lacking)))

    def _stand_ins(self) -> dict[Any, Any]:
        from ..state.torch_types import dtype_named
        from .dry_run import needs_values, stand_in

        small, planned = self._merger.side_decoder(), {}
        for key, node in self._saved.items():
            stored = self._merger.describe_node(node)
            if stored and not needs_values(dtype := dtype_named(stored[0], self._where(key)), stored[1]):
                planned[key] = _constant(stand_in(dtype, stored[1]))
            else:
                planned[key] = _plan_if_possible(small, node)
        small.read()
        return {key: item() for key, item in planned.items()}

    def _with_versions(self, entries: dict[Any, Any]) -> Any:
        state: Any = collections.OrderedDict(entries)
        if self._versions is not None:
            state._metadata = {key: dict(one) if isinstance(one, dict) else one for key, one in self._versions.items()}
        return state

    def _report(self, lacking: dict[str, str], unexpected: list[Any]) -> None:
        mismatches = self._merger.mismatches
        for key in self._live:
            if key in lacking:
                mismatches.lack(self._where(key), lacking[key])
        for key in unexpected:
            mismatches.leave(self._where(key), "saved, but not in the module")
        if any("lora_A" in str(key) for key in unexpected) and not any("lora_A" in key for key in self._live):
            mismatches.hint = "it holds a PEFT adapter: wrap the model with get_peft_model first"
        elif lacking and self._look_renamed(lacking, unexpected):
            mismatches.hint = (
                "the names seem to differ, and the layers that the checkpoint lacks would keep their initial values: "
                "load the file, rename its keys, and call load_state_dict"
            )

    def _look_renamed(self, lacking: dict[str, str], unexpected: list[Any]) -> bool:
        spare = {stored[1] for key in unexpected if (stored := self._merger.describe_node(self._saved[key]))}
        return all(key not in self._saved and getattr(self._live[key], "shape", None) in spare for key in lacking)

    def _plan_entry(self, key: str, outcome: "Outcome | None") -> Deferred:
        here, node = self._live.get(key), self._saved[key]
        if modules.is_lazy(here) and node is None:
            return _constant(here)
        if sharding.is_flat_shard(here) and (stored := self._merger.describe_node(node)):
            from ..state.flat_shards import FlatShard
            from ..state.torch_types import dtype_named

            here = FlatShard(here.held, here.shape, dtype_named(stored[0], self._where(key)))
        # Reading into the live tensor is right only if the module would copy the saved one there as it is.
        if outcome is None or key in outcome.copied_as_is:
            return self._merger.borrow(here, node, self._where(key))
        return self._merger.plan(node, self._where(key))

    def _load(self, entries: dict[str, Deferred]) -> Any:
        module, state = self._module, {key: entry() for key, entry in entries.items()}
        self._warn_of_casts(state)
        fsdp1.drop_gathered(module)
        parameters = dict(module.named_parameters())
        result = self._hand_over(state)
        unread = set(getattr(result, "unexpected_keys", ())) - adapters.load_quantization_state(module, state)
        self._warn_of_unread({key: state[key] for key in unread & state.keys()})
        for name, parameter in module.named_parameters():
            if parameters.get(name, parameter) is not parameter:
                self._merger.replaced[id(parameters[name])] = parameters[name], parameter
        return module

    def _hand_over(self, state: dict[str, Any]) -> Any:
        from .dry_run import load_leniently

        module = self._module
        try:
            with sharding.whole_parameters(module, self._gathers):
                return load_leniently(module, self._with_versions(state))
        except Exception:
            if self._gathers or not sharding.has_fsdp1(module):
                raise
        # A hook wants the values of a parameter. The ranges have been read, so gathering them gives the saved ones.
        with fsdp1.gathering(module):
            whole = {key: one for key, one in module.state_dict().items() if sharding.is_flat_shard(state.get(key))}
            return load_leniently(module, self._with_versions(state | whole))

    def _warn_of_casts(self, state: dict[str, Any]) -> None:
        pairs = ((key, saved, self._live.get(key)) for key, saved in state.items())
        tensors = (pair for pair in pairs if all(is_a(one, "torch", "Tensor") for one in pair[1:]))
        cast = [(key, saved.dtype, here.dtype) for key, saved, here in tensors if saved.dtype != here.dtype]
        if cast := [one for one in cast if not modules.is_lazy(self._live[one[0]])]:
            name, saved, here = self._unwrap(cast[0][0]), str(cast[0][1]).removeprefix("torch."), cast[0][2]
            example = f"{name} was saved as {saved}, and is {here} here"
            log.warning("%d tensors of %r change their dtype: %s", len(cast), self._path, example)

    def _warn_of_unread(self, unread: dict[str, Any]) -> None:
        """Such an entry is restored only if the module gave its own memory for it."""
        now, torch = modules.state_dict(self._module)[0] if unread else {}, sys.modules["torch"]
        for key, saved in unread.items():
            is_tensor = (
                torch.is_tensor(saved) and torch.is_tensor(now.get(key)) and not sharding.is_flat_shard(now[key])
            )
            if is_tensor and not torch.equal(saved.to(now[key].device), now[key]):
                log.warning(
                    "%s is not restored: the module writes it into its state dict, and does not read it back\n"
                    "hint: have its _load_from_state_dict take it",
                    self._where(key),
                )
                return


def _constant(value: Any) -> Deferred:
    return lambda: value


def _plan_if_possible(decoder: Decoder, node: Any) -> Deferred:
    """A value that cannot be made is reported by the real plan, if the module wants it."""
    with contextlib.suppress(Unsupported):
        return decoder.plan(node, "")
    return _constant(None)


def _without_foreign_wrappers(saved: dict[Any, Any], known: dict[str, str]) -> dict[Any, Any]:
    """A state dict that others saved may still show DDP, `torch.compile` and activation checkpointing in its names."""

    is_wrapped = all(str(name).startswith("module.") for name in saved)
    if is_wrapped and saved and not any(name.startswith("module.") for name in known):
        return _without_foreign_wrappers({name.removeprefix("module."): node for name, node in saved.items()}, known)

    def unwrap(name: Any) -> Any:
        if name in known or not isinstance(name, str):
            return name
        bare = ".".join(step for step in name.split(".") if step != "_orig_mod" and step not in modules.HIDDEN_STEPS)
        while bare not in known and bare.startswith("module."):
            bare = bare.removeprefix("module.")
        return bare if bare in known and bare not in saved else name

    return {unwrap(name): node for name, node in saved.items()}


def _with_ties(saved: dict[Any, Any], live: dict[str, Any]) -> dict[Any, Any]:
    """`save_pretrained` and safetensors' `save_model` write a tied tensor under only one of its names."""
    arrays = {name: libraries.writable(value) for name, value in live.items()}
    identities = {name: array.identity() for name, array in arrays.items() if array}
    nodes = {identity: saved[name] for name, identity in identities.items() if name in saved}
    return {name: nodes[identity] for name, identity in identities.items() if identity in nodes} | saved


def _may_resize(module: Any, key: str) -> bool:
    """Observers of quantization, for one, give their buffers the saved shape as they load."""
    prefix, _, name = key.rpartition(".")
    try:
        owner = module.get_submodule(prefix)
    except AttributeError:
        return False
    return name not in owner._parameters and not owner._load_from_state_dict.__module__.startswith("torch.nn.")
