"""Tells whether two module classes run the same code.

transformers gives each model its own copy of every class. A copy whose ``forward`` and helpers compile to the same
instructions as a class that torchweld knows can be switched in the same way, and any other is left alone.
"""

import dis
import functools
from collections.abc import Iterator
from types import CodeType, FunctionType

_KNOWN_LIBRARIES = ("torch", "transformers", "diffusers", "kernels")  # the last supplies transformers' decorators


def _instructions(code: CodeType) -> Iterator[tuple[str, object]]:
    for instruction in dis.get_instructions(code):
        if isinstance(instruction.argval, CodeType):
            yield from _instructions(instruction.argval)
        else:
            yield instruction.opname, instruction.argval


def _unwrap(value: object) -> Iterator[FunctionType]:
    """Each decorator's wrapper, and then the function itself."""
    while callable(value):
        if isinstance(value, FunctionType):
            yield value
        value = getattr(value, "__wrapped__", None)


def _file_of(function: FunctionType) -> str:
    return function.__globals__.get("__name__", "")


@functools.cache
def fingerprint(kind: type) -> dict[str, object] | None:
    """The code of ``forward``, and of the functions and methods that it reaches in its own file.

    None if any of those comes from a third library, which may have replaced it even in the class that torchweld knows.
    """
    found: dict[str, object] = {}
    files: set[str] = set()

    def visit(name: str, value: object, caller: FunctionType | None) -> None:
        layers = list(_unwrap(value))
        if not layers or name in found:
            return
        files.update(map(_file_of, layers))
        function = found[name] = layers[-1]
        if caller is not None and _file_of(function) != _file_of(caller):
            return
        instructions = found[name] = list(_instructions(function.__code__))
        for operation, operand in instructions:
            if operation == "LOAD_GLOBAL":
                visit(str(operand), function.__globals__.get(str(operand)), function)
            elif operation in ("LOAD_METHOD", "LOAD_ATTR"):
                visit(f"self.{operand}", getattr(kind, str(operand), None), function)

    visit("forward", getattr(kind, "forward", None), None)
    return found if all(file.partition(".")[0] in _KNOWN_LIBRARIES for file in files) else None
