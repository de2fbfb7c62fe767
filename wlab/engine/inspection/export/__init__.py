"""The model as a file for use without wlab. An export leaves the run as it was."""
