"""Checkpoints: what they hold, restoring on other ranks, and migrating old ones."""
