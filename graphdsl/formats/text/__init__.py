"""Writes and reads the whole text form, constants included."""
