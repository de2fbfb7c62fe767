"""Reading a run without changing it: statistics, tensors, watchpoints, the doctor and export."""
