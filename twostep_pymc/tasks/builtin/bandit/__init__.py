"""Bandit tasks: every arm on offer, or two stimuli of many on each trial."""
