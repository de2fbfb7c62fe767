"""The step boundary, and the commands and jobs that run there."""
