"""`wlab shrink`: choosing each round, and carrying the rounds through the step boundary."""
