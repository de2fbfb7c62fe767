"""An optimizer's state, as edits and checkpoints need it."""
