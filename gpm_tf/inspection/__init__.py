"""What people read of a memory: its summary, its drift and its picture."""
