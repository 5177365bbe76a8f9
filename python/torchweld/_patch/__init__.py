"""Switches the modules of a transformers or diffusers model to torchweld's ops."""
