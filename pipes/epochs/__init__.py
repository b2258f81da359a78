"""Tracks which epoch an iteration is and where it starts, and saves that position."""
