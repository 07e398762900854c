"""What the user chose in `optimize`, as the pipeline and the engines see it."""

from __future__ import annotations

from collections.abc import Callable
from dataclasses import dataclass, field

import torch
from torch.fx import Graph

from ._codegen.isa import Isa, has_amx
from ._progress import Spent
from ._quant.accuracy import Accuracy
from ._quant.observers import Observations
from ._quant.recipe import Recipe

ENGINES = ("auto", "native", "onednn", "aten")


@dataclass(frozen=True, eq=False)
class Settings:
    isa: Isa | None
    engine: str = "auto"
    dtype: torch.dtype | None = None  # of the layers that the recipe does not name
    recipe: Recipe | None = None
    observations: Observations | None = None  # set while calibrating
    accuracy: Accuracy | None = None  # set while lower precision is measured in service
    chooser: Callable[[Graph, Settings], None] | None = None  # sets the layers' precisions, in place of all the above
    tables: str = ""  # the precision of embedding tables, if it does not follow the layers'
    fuses: bool = True
    compares_values: bool = True  # with eager's, at a capture's first call
    spent: Spent = field(default_factory=Spent)  # all of a model's settings share one
    module_path: str = ""  # of the module that the graph was traced from

    @property
    def uses_onednn(self) -> bool:
        """For bf16 and int8 layers. AMX is many times faster than the vectors that kernels are generated for."""
        return self.engine == "onednn" or (self.engine == "auto" and self.isa is not None and has_amx(self.isa))

    @property
    def lowers_precision(self) -> bool:
        return self.observations is None and (self.dtype is not None or self.recipe is not None)
