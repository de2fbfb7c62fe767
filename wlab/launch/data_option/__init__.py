"""`--data`. `reading.py` finds what a path holds, and `fitting.py` makes datasets of it that suit the model."""
