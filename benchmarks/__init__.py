"""Times each op beside its installed peers and its floor. `python -m benchmarks --help` shows how."""
