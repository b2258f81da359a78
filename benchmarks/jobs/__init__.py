"""Ordinary jobs, each beside the plain code that a user would write in its place."""
