"""The step loop and the scheduler: which sequences run in each step, and which are preempted."""
