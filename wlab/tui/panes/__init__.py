"""The dashboard's tabs, one in each module."""
