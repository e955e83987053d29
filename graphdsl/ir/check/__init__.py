"""Shape inference, validation, and the diagnostics that explain a fault."""
