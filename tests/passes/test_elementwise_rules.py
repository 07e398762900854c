import math

import pytest
import torch
import torch.nn.functional as F

from tests.support.modules import compare, optimized
from tests.support.tensors import SPECIALS, values

FLOATS = torch.cat([values(20) * 3, torch.tensor([*SPECIALS, 1, -1, 0.5, 2.5, -3, 3, 6, 30, -30, 1e-30])])
WHOLE = torch.tensor([0, 1, -1, 2, -2, 3, 7, -7, 31, 63, 64, 100, -100, -128, 127])
UNARY = """exp expm1 exp2 log log2 log10 log1p tanh sigmoid erf erfc sin cos tan asin acos atan sinh cosh asinh acosh
    atanh sqrt rsqrt reciprocal neg abs sign sgn floor ceil trunc round frac isnan isinf logical_not"""
ACTIVATIONS = "relu relu6 hardtanh hardsigmoid hardswish leaky_relu elu selu celu silu softplus mish logsigmoid"
BINARY = "add sub rsub mul div floor_divide remainder fmod pow maximum minimum atan2 hypot copysign"
COMPARISONS = "lt le gt ge eq ne logical_and logical_or logical_xor"


@pytest.mark.parametrize("name", [*UNARY.split(), *ACTIVATIONS.split()])
def test_unary_operators(name):
    function = getattr(F if name in ACTIVATIONS.split() else torch, name)
    fast = optimized(function)
    torch.testing.assert_close(fast(FLOATS), function(FLOATS), rtol=2e-6, atol=1e-6, equal_nan=True)
    compare(function, FLOATS)


@pytest.mark.parametrize("name", [*BINARY.split(), *COMPARISONS.split()])
def test_binary_operators_on_every_pair(name):
    compare(getattr(torch, name), FLOATS[:, None], FLOATS.clone())


@pytest.mark.parametrize(
    "function",
    [
        lambda x: (F.gelu(x.clamp(-40, 40)), F.gelu(x, approximate="tanh")),
        lambda x: (torch.add(x, x * x, alpha=-2), torch.sub(x, 3, alpha=0.5), 2 - x, 2 / x, 2**x),
        lambda x: [x**power for power in (0, 0.5, -0.5, 2, 3, -1, -2, 1.5)],
        lambda x: (x.clamp(2, 1), x.clamp(min=math.nan), x.clamp(max=-x), F.hardtanh(x, -2, 0.5)),
        lambda x: (F.softplus(x, 2, 3), F.elu(x, 0.3), F.leaky_relu(x, -2), F.threshold(x, 1, 9), x.nan_to_num()),
        lambda x: (torch.where(x > 0, 1, x), x.masked_fill(x < 0, -math.inf), x.masked_fill(x < 0, x[0])),
        lambda x: (x // -2, x % -2, 7 // x, torch.div(x, 0.3, rounding_mode="trunc")),
    ],
)
def test_numbers_and_keywords(function):
    compare(function, FLOATS)


def test_the_sign_of_zero():
    compare(lambda x: [1 / y for y in (x // 2, x % 2, x.expm1(), x.sin(), x.tanh(), -x)], torch.tensor([0.0, -0.0]))


def test_logarithms_are_exact_at_whole_powers():
    compare(torch.log2, 2.0 ** torch.arange(-149, 128, dtype=torch.float64).float(), tolerance=0)
    compare(torch.log10, torch.tensor([10.0**power for power in range(-20, 39)]), tolerance=0)


@pytest.mark.parametrize("dtype", [torch.int64, torch.int8, torch.uint8], ids=str)
def test_integer_arithmetic(dtype):
    def function(x, y):
        quotients = (x // y, x % y, x.fmod(y), torch.div(x, y, rounding_mode="trunc"), x // 7, x % -7, 100 // y)
        return (*quotients, x << y, x >> y, 1 << y, x >> 2, x**0, x**7, x / y, (x & y) ^ ~x, x == -1)

    compare(function, WHOLE[:, None].to(dtype), WHOLE[1:].to(dtype))


def test_the_least_integer_over_minus_one_does_not_trap():
    least, fast = torch.tensor([-(1 << 63)] * 3), optimized(lambda x, y: (x // y, x % y))
    quotient, rest = fast(least, torch.tensor([-1, -1, -1]))
    assert torch.equal(quotient, least) and not rest.any()


def test_an_integer_divisor_of_zero_raises_eagers_error():
    compare(torch.floor_divide, WHOLE[1:], WHOLE[1:] * 2)
    with pytest.raises(RuntimeError, match="ZeroDivisionError"):
        optimized(torch.floor_divide)(WHOLE, WHOLE * 2)


@pytest.mark.parametrize(
    ("first", "second"),
    [(torch.uint8, torch.int8), (torch.bool, torch.int32), (torch.int64, torch.half), (torch.half, torch.bfloat16)],
)
def test_promotion(first, second):
    def function(x, y):
        return x + y, x * y[0], x * 2.5, x < y, x >= 0.5, torch.where(x > y, x, y), torch.cat([x, y])

    compare(function, values(19, dtype=first), values(19, dtype=second, seed=1))


def test_arithmetic_on_booleans():
    x = values(3, 19, dtype=torch.bool)
    compare(lambda x: (x + x[0], x * x[0], x + 1, x.sum(0, dtype=torch.bool), F.pad(x, (1, 1), value=0.5)), x)


@pytest.mark.parametrize("dtype", [torch.float16, torch.bfloat16])
def test_half_dtypes_round_where_eager_does(dtype):
    x = (values(99) * 9).to(dtype)
    compare(lambda x: (x + 1.003, (x * 1.003 - x) * 7, x > 0.1), x, tolerance=0)
    compare(lambda x: (x % 0.3, torch.div(x, x[0] / 9, rounding_mode="trunc")), x, tolerance=0, native=False)


def test_sizes_as_numbers():
    def function(x, ids):
        length = x.shape[1]
        return x / math.sqrt(length), x * length**-0.5, x.clamp(max=length), ids // length, ids % length < len(x)

    compare(function, values(2, 5), WHOLE, then=[(values(3, 9), WHOLE), (values(1, 1), WHOLE)])


@pytest.mark.parametrize(
    ("function", "dtype"),
    [
        (lambda x: x.clamp(min=300), torch.uint8),
        (lambda x: x.masked_fill(x > 0, -1e9), torch.float16),
        (lambda x: torch.add(x, x, alpha=0.5), torch.int64),
        (lambda x: F.pad(x, (1, 1), value=math.inf), torch.int64),
        (lambda x: F.pad(x, (-6, 4)), torch.float32),
        (lambda x: F.layer_norm(x, (5,), x[0].bfloat16()), torch.float32),
        (lambda x: x.softmax(1), torch.int64),
        (F.softplus, torch.int64),
        (torch.bitwise_not, torch.float32),
        (torch.relu, torch.bool),
        (torch.argmax, torch.bool),
    ],
)
def test_what_eager_refuses_is_refused_alike(function, dtype):
    x = values(3, 5, dtype=dtype)
    with pytest.raises(RuntimeError) as expected:
        function(x)
    with pytest.raises(expected.type) as raised:
        optimized(function)(x)
    assert str(raised.value) == str(expected.value)
