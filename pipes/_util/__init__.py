"""Helpers that know nothing of pipes, files or batches."""
