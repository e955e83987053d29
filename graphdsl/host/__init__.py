"""What an op that runs on the host may ask of the session that runs it."""
