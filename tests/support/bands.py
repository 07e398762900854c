"""Shows which layers run in bands, and makes small ones do so."""

import contextlib
from unittest import mock

from tests.support.guards import POISON
from torchweld._backends.native import bands, convolutions
from torchweld._runtime import program


def _poisoned_workspace(nbytes):
    workspace = program._Workspace(nbytes)
    workspace._pages.fill_(POISON)
    return workspace


@contextlib.contextmanager
def chains(lines=None):
    """Gives the lengths of the chains that are planned. With `lines`, any chain pays, in bands no taller than that."""
    found, join = [], bands.in_bands
    with contextlib.ExitStack() as stack:
        patch = stack.enter_context
        patch(mock.patch.object(bands, "in_bands", lambda each, *rest: found.append(len(each)) or join(each, *rest)))
        patch(mock.patch.multiple(program, _take_workspace=_poisoned_workspace, _idle_workspaces=[]))
        patch(mock.patch.object(convolutions, "choose_method", lambda *_: None))
        patch(mock.patch.object(bands, "l2_bytes", lambda: 1 << 20))
        if lines is not None:
            patch(mock.patch.multiple(bands, _LARGE=0, _pays=lambda *_: lines > 0, _LITTLE_TWICE=100))
            patch(mock.patch.object(bands._Chain, "_tallest_band", lambda _: lines))
        yield found
