"""Inspecting a pipe: where its time goes, and what it would yield."""

from .check import Check, check
from .profile import Profile, profile

__all__ = ["Check", "Profile", "check", "profile"]
