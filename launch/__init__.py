"""Command-line programs. The only code that uses gin and absl flags."""
