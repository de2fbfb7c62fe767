"""Files of a model's weights: writing them for `wlab export`, and loading them into a freshly built model."""
