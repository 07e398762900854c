"""IPEX's switch for packing a traced linear layer again. It has no effect: torchweld packs once for all sizes."""


def disable_jit_linear_repack() -> None:
    pass


def enable_jit_linear_repack() -> None:
    pass
