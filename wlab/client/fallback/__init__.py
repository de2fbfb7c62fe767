"""Answers `wlab.v1` requests through a server that has only ExperimentService, as far as that protocol can.

Such a server may toggle on FREEZE and replace the denied set on a denial, so requests are put in the form that means
the same either way.
"""
