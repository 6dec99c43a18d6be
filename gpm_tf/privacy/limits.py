"""How many examples must share a thing before the memory may keep it."""

# What fewer distinct examples than this have is not kept.
MIN_HOLDERS = 5
# No mean is kept of a group of fewer distinct examples than this.
MIN_EXAMPLES = 40
