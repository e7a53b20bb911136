"""Suites of experiments, and running them as jobs on this machine or on Slurm."""
