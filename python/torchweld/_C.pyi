from collections.abc import Callable

class OpEntry:
    name: str
    backends: list[str]
    autocast_operands: list[str]
    autocast_states: list[str]

def op_table() -> list[OpEntry]: ...
def explain(
    call: Callable[[], object], capability: int | None, assume_built: bool, /
) -> tuple[str, dict[str, str], str | None]: ...
def warn_once(warning: str) -> None: ...
def forget_warnings() -> None: ...
