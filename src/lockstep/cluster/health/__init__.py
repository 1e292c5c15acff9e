"""Noticing a rank that hangs, fails or is slow."""
