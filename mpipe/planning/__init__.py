"""The way from a job to a plan that fits, or to advice."""
