"""How an op is declared: its class, its fields and the helpers of its type rule."""
