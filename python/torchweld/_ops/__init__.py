"""Typed fronts for torch.ops.torchweld. Defaults, checks and casts live in C++."""
