"""Rewrites the table of routes in docs/ops.md from the rules that route real calls."""

from pathlib import Path

import torchweld
from torchweld.__main__ import _typical_calls, _typical_options

PAGE = Path(__file__).resolve().parents[1] / "docs/ops.md"
BEGIN, END = "<!-- begin: python -m scripts.backend_table -->\n", "<!-- end -->\n"
CAPABILITIES = [(7, 5), (8, 0), (8, 9), (9, 0), (10, 0), (12, 0)]


def render() -> str:
    ops_by_routes: dict[tuple[str, ...], list[str]] = {}
    for op, (_, arguments) in _typical_calls("meta").items():
        selections = (
            torchweld.select_backend(op, *arguments, capability=capability, **_typical_options(op))
            for capability in CAPABILITIES
        )
        routes = tuple(selection.name + (", warns" if selection.warning else "") for selection in selections)
        ops_by_routes.setdefault(routes, []).append(f"`{op}`")
    rows = [["Capability", *(f"{major}.{minor}" for major, minor in CAPABILITIES)], ["---"] * (1 + len(CAPABILITIES))]
    rows += [[", ".join(ops), *routes] for routes, ops in ops_by_routes.items()]
    before, _, rest = PAGE.read_text().partition(BEGIN)
    return before + BEGIN + "".join(f"| {' | '.join(row)} |\n" for row in rows) + END + rest.partition(END)[2]


if __name__ == "__main__":
    PAGE.write_text(render())
