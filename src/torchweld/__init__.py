"""Makes PyTorch models fast on CPUs in one line."""

from ._api import explain, optimize, recipe_of, refresh, warmup
from ._artifact.errors import ModelFileError
from ._artifact.loading import load
from ._artifact.saving import save
from ._frontend.gate import StrictError
from ._quant.error import AccuracyWarning
from ._quant.files import RecipeError
from ._quant.recipe import Recipe
from ._report import Report, Step

__all__ = [
    "AccuracyWarning",
    "ModelFileError",
    "Recipe",
    "RecipeError",
    "Report",
    "Step",
    "StrictError",
    "explain",
    "load",
    "optimize",
    "recipe_of",
    "refresh",
    "save",
    "warmup",
]
