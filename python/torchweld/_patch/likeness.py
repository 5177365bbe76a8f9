"""Tells which code a module class runs.

transformers gives each model its own copy of every class, and rewrites them from one release to the next. A class is
switched only if its ``forward`` and helpers read the same as in a class, and a release, that the tests have passed on.
"""

import ast
import functools
import hashlib
import inspect
from collections.abc import Iterator
from types import FunctionType

from torch import nn

_KNOWN_LIBRARIES = ("torch", "transformers", "diffusers", "kernels")  # the last supplies transformers' decorators


class _DropRemarks(ast.NodeTransformer):
    """Drops what does not bear on a result: docstrings, annotations, decorators and formatted messages."""

    def visit_FunctionDef(self, node: ast.FunctionDef) -> ast.AST:
        node.returns, node.decorator_list = None, []
        return self.generic_visit(node)

    def visit_arg(self, node: ast.arg) -> ast.AST:
        return ast.arg(node.arg)

    def visit_AnnAssign(self, node: ast.AnnAssign) -> ast.AST | None:
        return node.value and ast.copy_location(ast.Assign([node.target], self.visit(node.value)), node)

    def visit_Expr(self, node: ast.Expr) -> ast.AST | None:
        return None if isinstance(node.value, ast.Constant) else self.generic_visit(node)

    def visit_JoinedStr(self, node: ast.JoinedStr) -> ast.AST:
        return ast.Constant("")


def _parse(function: FunctionType) -> ast.AST:
    source = inspect.getsource(function.__code__)  # of the code object, which no wrapper can redirect
    tree = ast.parse(f"if 1:\n{source}" if source[0].isspace() else source)
    definitions = (node for node in ast.walk(tree) if isinstance(node, ast.FunctionDef))
    return _DropRemarks().visit(next(definitions, tree))


def _outline(node: object) -> object:
    """As `ast.dump`, but the same under every Python."""
    if isinstance(node, ast.AST):
        fields = ((name, value) for name, value in ast.iter_fields(node) if value is not None and value != [])
        return type(node).__name__, [(name, _outline(value)) for name, value in fields]
    return list(map(_outline, node)) if isinstance(node, list) else node


def _unwrap(value: object) -> Iterator[FunctionType]:
    """Each decorator's wrapper, and then the function itself."""
    while callable(value):
        if isinstance(value, FunctionType):
            yield value
        forward = type(value).forward if isinstance(value, nn.Module) else None
        if isinstance(forward, FunctionType) and _file_of(forward).startswith("kernels."):
            value = inspect.getclosurevars(forward).nonlocals.get("func")  # that library turns functions into modules
        else:
            value = getattr(value, "__wrapped__", None)


def _file_of(function: FunctionType) -> str:
    return function.__globals__.get("__name__", "")


def reached_code(kind: type) -> dict[str, ast.AST | str] | None:
    """``forward``, and the functions and methods that it reaches: their code in its own file, and their names beyond.

    None if any of those comes from a third library, which may have replaced it even in a class that torchweld knows.
    """
    found: dict[str, ast.AST | str] = {}
    files: set[str] = set()

    def visit(name: str, value: object, caller: FunctionType | None) -> None:
        layers = list(_unwrap(value))
        if not layers or name in found:
            return
        files.update(map(_file_of, layers))
        function = layers[-1]
        if caller is not None and _file_of(function) != _file_of(caller):
            found[name] = function.__qualname__
            return
        tree = found[name] = _parse(function)
        for node in ast.walk(tree):
            if isinstance(node, ast.Name):
                visit(node.id, function.__globals__.get(node.id), function)
            elif isinstance(node, ast.Attribute) and isinstance(node.value, ast.Name) and node.value.id == "self":
                visit(f"self.{node.attr}", getattr(kind, node.attr, None), function)

    try:
        visit("forward", getattr(kind, "forward", None), None)
    except (OSError, SyntaxError):  # it has no source, or is a lambda in the midst of a statement
        return None
    return found if found and all(file.partition(".")[0] in _KNOWN_LIBRARIES for file in files) else None


@functools.cache
def fingerprint(kind: type) -> str | None:
    if (code := reached_code(kind)) is None:
        return None
    outlines = [(name, _outline(code[name])) for name in sorted(code)]
    return hashlib.sha256(ascii(outlines).encode()).hexdigest()[:16]
