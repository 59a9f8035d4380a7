"""Plans the memory of ML models ahead of time, and runs them in it."""

from importlib.metadata import version as _version

from memplan._commands import BadInputError, DoesNotFitError, Option
from memplan._placement import Buffer, Placement, place
from memplan._plan import Plan, plan
from memplan._run import Model, Port, compile, load

__version__ = _version("memplan")
__all__ = [
    "BadInputError",
    "Buffer",
    "DoesNotFitError",
    "Model",
    "Option",
    "Placement",
    "Plan",
    "Port",
    "compile",
    "load",
    "place",
    "plan",
]
