"""Rules for the special functions of statistics."""
