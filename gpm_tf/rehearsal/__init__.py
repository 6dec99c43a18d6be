"""What a model rehearses on: inputs like the old ones, and the place where they enter it."""
