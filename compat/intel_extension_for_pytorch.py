"""Stands for Intel Extension for PyTorch, unless that is installed itself.

This is a module and the real one is a package, so in one folder neither overwrites the other and Python prefers IPEX.
"""

import os
import sys
from importlib.machinery import PathFinder
from importlib.util import module_from_spec

_HERE = os.path.dirname(os.path.realpath(__file__))
_real = PathFinder.find_spec(__name__, [folder for folder in sys.path if os.path.realpath(folder) != _HERE])
if _real and _real.loader and _real.submodule_search_locations:
    sys.modules[__name__] = module_from_spec(_real)
    _real.loader.exec_module(sys.modules[__name__])
else:
    from torchweld.ipex._names import answer_to

    answer_to(__name__)
