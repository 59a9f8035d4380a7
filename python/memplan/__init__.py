"""Plans the memory of ML models ahead of time."""

from memplan._commands import BadInputError, DoesNotFitError, Option
from memplan._placement import Buffer, Placement, place
from memplan._plan import Plan, plan

__all__ = [
    "BadInputError",
    "Buffer",
    "DoesNotFitError",
    "Option",
    "Placement",
    "Plan",
    "place",
    "plan",
]
