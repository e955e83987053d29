"""`vmap`, and `jacobian`, which maps a derivative over a basis."""
