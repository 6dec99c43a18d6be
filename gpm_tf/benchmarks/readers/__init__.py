"""From files on disk to memory-mapped arrays. Nothing here knows of tasks."""
