"""Training recipes: reading a TrainConfig or an OptimizationParameters, and what they do to samples and gradients."""
