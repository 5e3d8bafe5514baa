"""Puts a wrapper around a library's function, and takes it off again."""

import contextlib
import functools
import inspect
import sys
import types
from collections.abc import Callable, Iterator
from typing import Any, TypeAlias

Around: TypeAlias = Callable[[Callable[..., Any], tuple[Any, ...], dict[str, Any]], Any]
"""Is called instead, with the original function and the arguments."""

Undo: TypeAlias = Callable[[], None]


def find(module: object, name: str) -> tuple[object, str, Any]:
    """The owner, the attribute and the function that a dotted name leads to."""
    *path, attribute = name.split(".")
    owner = functools.reduce(getattr, path, module)
    found = inspect.getattr_static(owner, attribute) if isinstance(owner, type) else getattr(owner, attribute)
    function = found.__func__ if isinstance(found, classmethod | staticmethod | types.MethodType) else found
    if isinstance(function, type) or not callable(function):
        raise TypeError(f"{name} is not a function")
    # What a decorator written in C wraps (NumPy's dispatcher) can be changed in place, and the decorator cannot.
    if not inspect.isfunction(function) and inspect.isfunction(wrapped := getattr(function, "__wrapped__", None)):
        function = wrapped
    if inspect.iscoroutinefunction(function) or inspect.isgeneratorfunction(function):
        raise TypeError(f"{name} returns before it has done its work")
    return owner, attribute, function


def positions(function: Callable[..., Any]) -> dict[str, int]:
    try:
        parameters = inspect.signature(function).parameters.values()
    except ValueError:
        return {}
    by_position = (inspect.Parameter.POSITIONAL_ONLY, inspect.Parameter.POSITIONAL_OR_KEYWORD)
    return {one.name: position for position, one in enumerate(parameters) if one.kind in by_position}


def takes(function: Callable[..., Any], parameter: str) -> bool:
    """Also true where that cannot be known."""
    try:
        parameters = inspect.signature(function).parameters
    except ValueError:
        return True
    return parameter in parameters or any(one.kind is one.VAR_KEYWORD for one in parameters.values())


def wrap(owner: object, attribute: str, function: Any, around: Around) -> Undo:
    if isinstance(function, types.FunctionType):
        return _swap_with_copies(owner, attribute, function, around)
    if isinstance(owner, type) and function is object.__init__:
        return _add_init(owner, around)
    return _rebind(owner, attribute, function, around)


def _swap_with_copies(owner: object, attribute: str, function: Any, around: Around) -> Undo:
    """A library may copy a method into each subclass, as Transformers does to give each its own docstring."""
    code = function.__code__
    undos = [_swap_code(one, around) for one in {function, *_copies(owner, attribute, code)}]

    def undo() -> None:
        for made_since in list(_copies(owner, attribute, function.__code__)):
            made_since.__code__ = code
        for one in undos:
            one()

    return undo


def _copies(owner: object, attribute: str, code: types.CodeType) -> Iterator[types.FunctionType]:
    subclasses: list[type] = type.__subclasses__(owner) if isinstance(owner, type) else []
    for subclass in subclasses:
        found = vars(subclass).get(attribute)
        found = found.__func__ if isinstance(found, classmethod | staticmethod) else found
        if isinstance(found, types.FunctionType) and found.__code__ is code:
            yield found
        yield from _copies(subclass, attribute, code)


def _swap_code(function: Any, around: Around) -> Undo:
    """The function stays the same object, so every name that it was imported under leads to the wrapper too."""
    code, own = function.__code__, dict(vars(function))
    original = types.FunctionType(code, function.__globals__, None, function.__defaults__, function.__closure__)
    original.__kwdefaults__ = function.__kwdefaults__
    functools.update_wrapper(original, function)
    del original.__wrapped__  # type: ignore[attr-defined]
    vars(original).update(own)
    added = {"__signature__": inspect.signature(function), "__wrapped__": original}

    def call(args: tuple[Any, ...], kwargs: dict[str, Any]) -> Any:
        return around(original, args, kwargs)

    template = _template(len(code.co_freevars))
    constants = tuple(call if constant == "call" else constant for constant in template.co_consts)
    function.__code__ = template.replace(co_consts=constants, co_name=code.co_name, co_qualname=code.co_qualname)
    vars(function).update(added | own)

    def undo() -> None:
        function.__code__ = code
        for name in added.keys() - own.keys():
            vars(function).pop(name, None)

    return undo


@functools.cache
def _template(free_variables: int) -> types.CodeType:
    """New code must have as many free variables as the old. It has the library's globals, so it calls a constant."""
    names = ", ".join(f"_{number}" for number in range(free_variables))
    source = (
        f"def outer({names}):\n"
        "    def inner(*args, **kwargs):\n"
        "        call = 'call'\n"
        "        return call(args, kwargs)\n"
        f"        ({names})\n"
        "    return inner\n"
    )
    namespace: dict[str, Any] = {}
    exec(compile(source, "<tensorkeep hook>", "exec"), namespace)
    code: types.CodeType = namespace["outer"](*[None] * free_variables).__code__
    return code


def _add_init(owner: Any, around: Around) -> Undo:
    """A native class does its work in `__new__`, which cannot be wrapped. An `__init__` hears the same arguments."""

    def __init__(*args: Any, **kwargs: Any) -> None:
        around(lambda *_, **__: None, args, kwargs)

    with contextlib.suppress(ValueError):
        signature = inspect.signature(owner)
        parameters = [inspect.Parameter("self", inspect.Parameter.POSITIONAL_ONLY), *signature.parameters.values()]
        vars(__init__)["__signature__"] = signature.replace(parameters=parameters)
    owner.__init__ = __init__
    return lambda: delattr(owner, "__init__")


class _StandIn:
    """Like the C function that it stands for, and unlike a Python one, it does not become a method in a class."""

    def __init__(self, function: Any, around: Around) -> None:
        functools.update_wrapper(self, function)
        self._function, self._around = function, around

    def __call__(self, /, *args: Any, **kwargs: Any) -> Any:
        return self._around(self._function, args, kwargs)

    def __reduce__(self) -> str:
        return str(self._function.__qualname__)

    def __repr__(self) -> str:
        return repr(self._function)


def _rebind(owner: object, attribute: str, function: Any, around: Around) -> Undo:
    """A function written in C cannot be changed, so the names for it are: its owner's, and those of all modules."""

    @functools.wraps(function)
    def method(*args: Any, **kwargs: Any) -> Any:
        return around(function, args, kwargs)

    wrapper = method if isinstance(owner, type) and hasattr(function, "__get__") else _StandIn(function, around)
    was_own = attribute in vars(owner)
    setattr(owner, attribute, wrapper)
    if isinstance(owner, types.ModuleType):
        _rename_everywhere(attribute, function, wrapper)

    def undo() -> None:
        if isinstance(owner, types.ModuleType):
            _rename_everywhere(attribute, wrapper, function)
        elif vars(owner).get(attribute) is wrapper:
            setattr(owner, attribute, function) if was_own else delattr(owner, attribute)

    return undo


def _rename_everywhere(attribute: str, old: object, new: object) -> None:
    """Searching every module for aliases would take long, so only the script is searched for those."""
    for name, module in list(sys.modules.items()):
        # Asking a lazy module for an attribute in the usual way would import what is behind it.
        # Some only pose as modules to `isinstance`.
        namespace = object.__getattribute__(module, "__dict__") if issubclass(type(module), types.ModuleType) else {}
        for key in list(namespace) if name == "__main__" else [attribute]:
            if namespace.get(key) is old:
                namespace[key] = new
