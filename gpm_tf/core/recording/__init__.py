"""From a model and batches to statistics. Nothing here changes a model or a memory."""
