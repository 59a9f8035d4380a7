"""Plans the memory of ML models ahead of time."""

from importlib.metadata import version as _version

from memplan._commands import BadInputError, DoesNotFitError, Option
from memplan._placement import Buffer, Placement, place
from memplan._plan import Plan, plan

__version__ = _version("memplan")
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
