"""The scoreboard's jobs. Each is defined here once: its data, its network and its scores."""

from perf.jobs import digits, photographs, series, texts
from perf.jobs.base import Data, Job, Pair, Settings

JOBS = {job.name: job for family in (digits, series, photographs, texts) for job in family.JOBS}

__all__ = ["JOBS", "Data", "Job", "Pair", "Settings"]
