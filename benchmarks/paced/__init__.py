"""Times schedules on paced devices, in simulated seconds. Nothing here runs on a GPU."""
