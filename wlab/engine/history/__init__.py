"""Making edits last, and going back: the journal, checkpoints, restore and undo."""
