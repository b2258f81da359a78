"""Pipes in training frameworks. Each module imports its framework, so import only what you use."""
