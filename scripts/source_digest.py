"""Hashes of each op's C++ and CUDA sources. They tie a built library and a GPU record to the code they came from."""

import hashlib
from pathlib import Path

CSRC = Path(__file__).resolve().parents[1] / "csrc"


def source_digests() -> dict[str, str]:
    ops = sorted(folder.name for folder in (CSRC / "ops").iterdir() if folder.name != "common")
    return {op: _digest(op) for op in ops}


def _digest(op: str) -> str:
    folders = [CSRC / layer / name for layer in ("kernels", "ops") for name in ("common", op)]
    digest = hashlib.sha256()
    for path in sorted(path for folder in folders for path in folder.rglob("*") if path.is_file()):
        digest.update(path.relative_to(CSRC).as_posix().encode() + b"\0" + path.read_bytes())
    return digest.hexdigest()[:16]
