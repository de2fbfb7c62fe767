"""`make test` takes a sample of the cases that are alike. `make soak` sets WLAB_TEST_ALL, and takes them all."""

import itertools
import os

ALL = bool(os.environ.get("WLAB_TEST_ALL"))


def amount(few, *, of):
    """Of steps, or of anything else that is repeated."""
    return of if ALL else few


def seeds(few, *, of):
    return range(amount(few, of=of))


def one_in(every, cases):
    return list(cases)[:: 1 if ALL else every]


def pairs(many, few):
    """The sample has each value of `many` once, with the values of `few` in turn."""
    return list(itertools.product(many, few) if ALL else zip(many, itertools.cycle(few)))
