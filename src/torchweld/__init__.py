"""Makes PyTorch models fast on CPUs in one line."""

from ._api import explain, optimize, recipe_of, refresh, warmup
from ._frontend.strict import StrictError
from ._profile.report import Report
from ._profile.step import Step
from ._quant.error import AccuracyWarning
from ._quant.files import RecipeError
from ._quant.recipe import Recipe
from ._serialize.format.errors import ModelFileError
from ._serialize.loading import load
from ._serialize.saving import save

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
