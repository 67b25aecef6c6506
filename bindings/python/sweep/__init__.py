"""Compares `attn_implementation="fmha"` with `"eager"` on every model type of transformers."""
