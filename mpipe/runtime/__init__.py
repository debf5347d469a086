"""Runs a plan on one rank: the engine, the executor of the schedule, and the state that they work on."""
