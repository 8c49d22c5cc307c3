"""Builds the benchmark programs, runs the contenders in interleaved rounds and tabulates them."""
