"""Makes PyTorch models fast on CPUs in one line."""

from ._api import explain, optimize, recipe_of, refresh, warmup
from ._frontend.gate import StrictError
from ._quant.error import AccuracyWarning
from ._quant.files import RecipeError
from ._quant.recipe import Recipe
from ._report import Report, Step

__all__ = [
    "AccuracyWarning",
    "Recipe",
    "RecipeError",
    "Report",
    "Step",
    "StrictError",
    "explain",
    "optimize",
    "recipe_of",
    "refresh",
    "warmup",
]
