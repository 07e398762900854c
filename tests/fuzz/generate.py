"""Writes a random case from a seed. Each line is tried on real tensors, and kept only if eager takes it."""

import random
import warnings

import torch
import torch.nn.functional as F
from torch import nn

from tests.fuzz import vocabulary
from tests.fuzz.case import LAYOUTS, Call, Case, Statement, tensor

_SIZES = (1, 2, 2, 3, 3, 4, 4, 5, 6, 7, 8, 9, 12, 16, 17, 32)
_MOST_ELEMENTS = 40_000
_NOISE = 1e-3  # a tensor below this is what rounding left of zeros, as in the norm of a single value
_ATTEMPTS = 30
_SHARES = {"LAYERS": 6, "WEIGHTED": 1, "BUFFERED": 0.5, "ARITHMETIC": 6, "COPIES": 2, "VIEWS": 4, "WRITES": 2.5}


class Fields(dict):
    """Fills a template. A field that comes twice has the same value."""

    def __init__(self, rng, values, part):
        super().__init__(p=f"self.{part}")
        self.rng, self.values = rng, values
        names = list(values)
        self["x"] = names[-1] if rng.random() < 0.6 else rng.choice(names)
        self.shape = values[self["x"]].shape or (1,)

    def __missing__(self, field):
        words = vocabulary.WORDS.get(field)
        self[field] = self.rng.choice(words.split()) if words else getattr(self, field)()
        return self[field]

    def y(self):
        """Mostly another tensor that broadcasts with x."""
        fitting = [
            name
            for name, value in self.values.items()
            if all(1 in pair or pair[0] == pair[1] for pair in zip(value.shape[::-1], self.shape[::-1]))
        ]
        return self.rng.choice(fitting)

    def axis(self):
        return self.rng.randrange(-1, len(self.shape))

    other_axis = axis

    def last(self):
        return self.shape[-1]

    def channels(self):
        return self.shape[:2][-1]

    def order(self):
        return self.rng.sample(range(len(self.shape)), len(self.shape))

    def bound(self):
        size = f"{self['x']}.size({self['axis']})"
        from_size = (f"{size} - 2", f"{size} // 2", f"({size} - 3) // 2", f"{size} - {size} % 4", f"1 - {size}")
        return self.rng.choice(("1", "2", "-1", "-3", *from_size))

    def index(self):
        start, stop = (self.bound() if self.rng.random() < 0.6 else "" for _ in range(2))
        return ":, " * (self["axis"] % len(self.shape)) + f"{start}:{stop}" + self.rng.choice(("", "", ":2"))


def _templates(kind, without):
    lines = (line.strip() for line in getattr(vocabulary, kind).strip().splitlines())
    return [line for line in lines if not any(text in line for text in without)]


def _statement(rng, kind, values, without):
    name, part = f"v{len(values)}", f"p{len(values)}"
    fields = Fields(rng, values, part)
    text = rng.choice(_templates(kind, without)).format_map(fields)
    if kind == "LAYERS":
        return Statement(name, f"{name} = self.{part}({fields['x']})", f"self.{part} = {text}")
    text, _, shape = text.partition(" ; ")
    holder = "nn.Parameter" if kind == "WEIGHTED" else "nn.Buffer"
    return Statement(name, f"{name} = {text}", shape and f"self.{part} = {holder}(torch.randn({shape}))")


def _inputs(call, gradients):
    inputs = [tensor(shape, layout).requires_grad_(gradients == "all") for shape, layout in zip(*call)]
    return {f"x{number}": value for number, value in enumerate(inputs)}


def _run(statements, call, training, gradients):
    """Each tensor by name, or None if eager refuses the lines or they give nothing worth comparing."""
    model, values = nn.Module(), _inputs(call, gradients)
    model.scale = 1.5
    names = {"torch": torch, "F": F, "nn": nn, "self": model, **values}
    try:
        with torch.set_grad_enabled(gradients != "none"):
            for statement in statements:
                exec(statement.setup, names)
                model.train(training)
                exec(statement.code, names)
                values[statement.name] = value = names[statement.name]
                if not 0 < value.numel() <= _MOST_ELEMENTS or value.dim() > 5 or not value.isfinite().all():
                    return None
                if 0 < value.abs().max() < _NOISE:
                    return None
            if tracked := [value.sum() for value in values.values() if value.requires_grad]:
                sum(tracked).backward()
    except (RuntimeError, IndexError, ValueError, AssertionError, TypeError):
        return None
    return values


def _layouts(rng, count):
    return tuple(rng.choice(LAYOUTS) if rng.random() < 0.4 else "dense" for _ in range(count))


def _first_call(rng):
    shape = [_MOST_ELEMENTS]
    while torch.Size(shape).numel() > _MOST_ELEMENTS // 4:
        shape = [rng.choice(_SIZES) for _ in range(rng.choice((1, 2, 2, 3, 3, 3, 4, 4, 4, 4, 5)))]
    count = rng.choice((1, 1, 2))
    return Call((tuple(shape),) * count, _layouts(rng, count))


def _other_call(rng, first):
    shape = list(first.shapes[0])
    for _ in range(rng.choice((0, 1, 1, 2))):
        shape[rng.randrange(len(shape))] = rng.choice(_SIZES[:-1])
    layouts = first.layouts if rng.random() < 0.7 else _layouts(rng, len(first.layouts))
    return Call((tuple(shape),) * len(layouts), layouts)


def generate(seed, without=()):
    """`without` lists texts: a template or a change that contains one is left out."""
    with torch.random.fork_rng([]), warnings.catch_warnings():
        warnings.simplefilter("ignore")
        torch.manual_seed(seed)
        return _generate(random.Random(seed), without)


def _generate(rng, without):
    training, gradients = rng.random() < 0.4, rng.choice(("none", "none", "none", "weights", "all"))
    if gradients == "weights":  # torch 2.13 itself crashes in the backward of one, on a channels-last input
        without = (*without, "GroupNorm")
    first, statements = _first_call(rng), []
    values = _inputs(first, gradients)
    for kind in rng.choices(list(_SHARES), list(_SHARES.values()), k=rng.randint(3, 12)):
        for _ in range(_ATTEMPTS):
            statement = _statement(rng, kind, values, without)
            if found := _run([*statements, statement], first, training, gradients):
                statements, values = [*statements, statement], found
                break

    read = {name for statement in statements for name in statement.operands()}
    *earlier, last = values
    results = [name for name in earlier if rng.random() < (0.1 if name in read or name[0] == "x" else 0.7)]

    # With gradients, only the second call runs a whole step.
    events = [first, first] if gradients != "none" else [first]
    for _ in range(rng.randint(1, 3)):
        if rng.random() < 0.5:
            events.append(rng.choice(_templates("CHANGES", without)))
        others = (_other_call(rng, first) for _ in range(5))
        # Now and then, sizes that eager refuses.
        fits = (call for call in others if rng.random() < 0.1 or _run(statements, call, training, gradients))
        events.append(next(fits, first))
    entry = "compile" if rng.random() < 0.25 else "optimize"
    # From the third size on, a plan comes from a template.
    axis = rng.randrange(len(first.shapes[0]))
    for size in rng.sample(range(2, 40), rng.choice((0, 4))):
        shape = (*first.shapes[0][:axis], size, *first.shapes[0][axis + 1 :])
        call = Call((shape,) * len(first.layouts), first.layouts)
        if torch.Size(shape).numel() <= _MOST_ELEMENTS and _run(statements, call, training, gradients):
            events.append(call)
    return Case(tuple(statements), (*results, last), tuple(events), training, gradients, entry)
