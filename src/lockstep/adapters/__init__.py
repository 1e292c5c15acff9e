"""Trainers for code that was written for other frameworks. Each imports its framework only when it is used."""
