"""Training recipes: parses a TrainConfig or OptimizationParameters, and applies it to samples and gradients."""
