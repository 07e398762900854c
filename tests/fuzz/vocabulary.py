"""What the generator writes. A field in braces is filled by the method of that name in `generate.Fields`."""

# Each is called on {x}.
LAYERS = """
    nn.Linear({last}, {width}, bias={flag})
    nn.Linear({last}, {last})
    nn.Conv1d({channels}, {width}, {taps}, {step}, {padding}, bias={flag})
    nn.Conv1d({channels}, {channels}, {taps}, padding="same", dilation={step}, groups={channels})
    nn.Conv2d({channels}, {width}, {taps}, {step}, {padding}, bias={flag})
    nn.Conv2d({channels}, {channels}, 3, padding=1, padding_mode={padding_mode})
    nn.Conv2d({channels}, {channels}, {taps}, {step}, {padding}, groups={channels})
    nn.Conv2d({channels}, {width}, (1, {taps}), padding="same", dilation={step})
    nn.Conv3d({channels}, {width}, {taps}, {step}, {padding})
    nn.ConvTranspose1d({channels}, {width}, {taps}, {step}, {padding})
    nn.ConvTranspose2d({channels}, {width}, {taps}, {step}, {padding})
    nn.Sequential(nn.Conv2d({channels}, {width}, 3, padding=1), nn.BatchNorm2d({width}), nn.ReLU({flag}))
    nn.BatchNorm1d({channels}, affine={flag})
    nn.BatchNorm2d({channels}, track_running_stats={flag})
    nn.InstanceNorm1d({channels}, affine={flag})
    nn.InstanceNorm2d({channels}, track_running_stats={flag})
    nn.GroupNorm(1, {channels})
    nn.GroupNorm(2, {channels}, affine={flag})
    nn.LayerNorm({last}, elementwise_affine={flag})
    nn.RMSNorm({last}, eps=1e-3)
    nn.MaxPool1d({taps}, {step}, ceil_mode={flag})
    nn.MaxPool2d({taps}, {step}, {padding}, ceil_mode={flag})
    nn.AvgPool1d({taps}, {step}, {padding})
    nn.AvgPool2d({taps}, {step}, {padding}, count_include_pad={flag})
    nn.AvgPool3d({step})
    nn.AdaptiveAvgPool1d({small})
    nn.AdaptiveAvgPool2d({small})
    nn.AdaptiveMaxPool2d({small})
    nn.Upsample(scale_factor={step})
    nn.Upsample(scale_factor=1.5, mode="bilinear", align_corners={flag})
    nn.Upsample({width}, mode="linear")
    nn.PixelShuffle({step})
    nn.PReLU({channels})
    nn.Dropout({chance}, inplace={flag})
    nn.Dropout1d({chance})
    nn.Dropout2d({chance})
    nn.AlphaDropout({chance})
    nn.ReLU(inplace={flag})
    nn.SiLU(inplace={flag})
    nn.Hardswish(inplace={flag})
    nn.Identity()
    nn.MaxPool3d({step})
    nn.LPPool1d(2, {step})
    nn.AdaptiveMaxPool1d({small})
    nn.PixelUnshuffle({step})
    nn.ChannelShuffle(2)
    nn.LocalResponseNorm({small})
    nn.Unfold({small}, padding={padding})
    nn.Upsample(scale_factor=2, mode="bicubic")
    nn.utils.parametrizations.weight_norm(nn.Linear({last}, {width}))
    nn.TransformerEncoderLayer({last}, 2, {width}, 0.0, "gelu", batch_first={flag})
    nn.Flatten()
    nn.TransformerEncoderLayer({last}, 1, {width}, 0.0, batch_first=True, norm_first={flag})
"""

# Each has a weight, {p}, of the shape after the semicolon.
WEIGHTED = """
    {x} * {p} ; {last}
    {x} + {p}.tanh() ; {last}
    {x} @ {p} ; {last}, {width}
    F.linear({x}, F.normalize({p})) ; {width}, {last}
    {x} @ ({p} + {p}.T) ; {last}, {last}
    {p}[{x}.argmax(-1)] ; {last}, {width}
    F.embedding(({x} > 0).long(), {p}).sum(-1) ; 2, {width}
"""

# The same, with a buffer.
BUFFERED = """
    {x} - {p} ; {last}
    {x} * {p}.mul_(0.9) ; {last}
    {x} + {p}.lerp_({x}.detach().reshape(-1, {last}).mean(0), 0.1) ; {last}
"""

ARITHMETIC = """
    {x} + {y}
    {x} - {y} * {number}
    {x} * {y}
    {x} / ({y}.abs() + 1)
    {x} * self.scale
    {x} + {x}.size({axis})
    {x} / {x}.size({axis}) ** 0.5
    {number} - {x}
    {x} * 1
    {x} ** {small}
    torch.{binary}({x}, {y})
    torch.{unary}({x})
    F.{activation}({x})
    {x}.abs().add(0.5).{positive}()
    {x}.clamp(-0.5, {number})
    torch.where({x} > 0, {y}, {number})
    {x}.masked_fill({y} < 0, {number})
    torch.lerp({x}, {y}, 0.25)
    torch.addcmul({x}, {x}, {y})
    ({x} * 3).long().remainder(3).float()
    {x}.double().float()
    {x} + torch.arange({x}.size(-1))
    {x} + torch.rand_like({x})
    {x}.{reduction}({axis}, keepdim={flag})
    {x}.{reduction}(({axis}, {other_axis}), keepdim={flag})
    {x} - {x}.{reduction}({axis}, keepdim=True)
    {x}.mean()
    {x}.norm(dim={axis})
    {x}.prod({axis})
    {x}.topk(1, {axis}).values
    ({x} > 0).any({axis}).float()
    ({x} > {y}).sum({axis}) / 2
    torch.einsum("...i,...i->...", {x}, {y})
    F.one_hot({x}.argmax({axis}), 32).float()
    {x} * {x}.is_contiguous()
    {x} * 2 if {x}.size({axis}) % 2 else {x}
    {x}.max({axis}).values
    {x}.softmax({axis})
    {x}.log_softmax({axis})
    {x}.cumsum({axis})
    {x}.sort({axis}).values
    F.normalize({x}, dim={axis})
    F.glu({x}, {axis})
    {x} @ {y}.mT
    {x}.mT @ {y}
    F.scaled_dot_product_attention({x}, {y}, {y}, is_causal={flag})
    F.mse_loss({x}, {y})
    F.cross_entropy({x}, {y}.argmax(1))
"""

COPIES = """
    torch.cat([{x}, {y}], {axis})
    torch.cat([{x}], {axis})
    torch.stack([{x}, {y}], {axis})
    F.pad({x}, ({padding}, {amount}), value={number})
    F.pad({x}, ({padding}, 0, {amount}, 1))
    F.pad({x}, (1, {padding}), {pad_mode})
    {x}.flip({axis})
    {x}.roll({amount}, {axis})
    {x}.repeat_interleave({step}, {axis})
    {x}.repeat({step}, *[1] * ({x}.dim() - 1))
    {x}.tril({amount})
    {x}.clone()
    {x}.contiguous()
    {x}.contiguous(memory_format=torch.channels_last)
    {x}.float()
    {x}.to(memory_format=torch.contiguous_format)
    {x}.scatter_add({axis}, {y}.argmax({axis}, keepdim=True), {y})
    {x}.diag_embed()
    {x}.index_select({axis}, torch.tensor([0, {small}, 0]))
    {x}[..., [0, -1]]
    {x}.gather({axis}, {y}.argmax({axis}, keepdim=True))
    torch.zeros_like({x})
    {x}.new_ones({x}.shape)
"""

VIEWS = """
    {x}.transpose({axis}, {other_axis})
    {x}.permute({order})
    {x}.movedim({axis}, -1)
    {x}.flatten({axis})
    {x}.reshape({x}.size(0), -1)
    {x}.reshape(-1, {x}.size(-1))
    {x}.view({x}.shape)
    {x}.unflatten({axis}, (2, -1))
    {x}.unsqueeze({axis})
    {x}.squeeze({axis})
    {x}[None].expand({small}, *{x}.shape)
    {x}.expand_as({y})
    {x}[{index}]
    {x}[{index}]
    {x}.select({axis}, {amount})
    {x}.narrow({axis}, {bound}, 1)
    {x}.chunk(2, {axis})[-1]
    {x}.split({small}, {axis})[0]
    {x}.unbind({axis})[0]
    {x}.diagonal(0, {axis}, {other_axis})
    {x}.unfold({axis}, 2, {step})
    {x}.detach()
    {x}.ravel()
    {x}.mT.reshape({x}.shape)
    {x}.tensor_split({small}, {axis})[-1]
"""

WRITES = """
    {x}.add_({y})
    {x}.mul_({number})
    {x}.relu_()
    {x}.tanh_()
    {x}.clamp_(-0.5, 0.5)
    {x}.copy_({y})
    {x}.masked_fill_({y} > 0, {number})
    {x}[{index}].zero_()
    {x}[{index}].mul_(2)
    {x}[{index}].copy_({y}[{index}] * 2)
    {x}[{index}].fill_({number})
    {x}.index_fill_({axis}, torch.tensor([0]), {number})
    {x}.transpose({axis}, {other_axis}).add_(1)
    {x}.select({axis}, 0).add_({x}.select({axis}, -1))
    {x}[{index}].add_({x}.narrow({axis}, 0, 1))
    {x}.diagonal(0, {axis}, {other_axis}).zero_()
    {x}.index_put_(({y} > 0,), torch.tensor(0.5))
    {x}.cumsum_({axis})
    {x}.uniform_()
    {x}.clone().unsqueeze_({axis})
    {x}.clone().transpose_({axis}, {other_axis})
    torch.add({y}, 1, out={x})
"""

# Lines that run between calls.
CHANGES = """
    for weight in model.parameters(): weight.data.mul_(0.5)
    for weight in model.parameters(): weight.data[(0,) * weight.dim()] = 2.0
    for weight in model.parameters(): weight.detach().numpy()[...] += 0.25
    for weight in model.parameters(): weight.detach().add_(0.1)
    for weight in model.parameters(): weight.data = weight.data * -1
    for weight in list(model.parameters())[:1]: weight.requires_grad_(False)
    for buffer in model.buffers(): buffer.data.add_(1)
    model.load_state_dict({name: value + 1 for name, value in model.state_dict().items()})
    torch.optim.SGD([*model.parameters(), torch.zeros(1)], 0.01).step()
    model.zero_grad()
    model.scale = -0.5
    model.train()
    model.eval()
"""

WORDS = {
    "unary": "abs neg sin cos tanh sigmoid erf square sign floor round frac atan sinc nan_to_num",
    "binary": "maximum minimum copysign atan2 hypot logaddexp fmax floor_divide remainder",
    "activation": "relu relu6 gelu silu mish elu selu celu leaky_relu softplus logsigmoid hardtanh hardsigmoid"
    " hardswish softsign tanhshrink softshrink hardshrink",
    "positive": "log log1p log2 sqrt rsqrt reciprocal",
    "reduction": "sum mean amax amin logsumexp var std",
    "flag": "True False",
    "number": "0 1 2 -1 0.5 -0.25 3.0",
    "amount": "-1 0 1 2",
    "small": "1 2 3",
    "step": "1 1 2 2 3",
    "taps": "1 2 3 3 5",
    "padding": "0 0 1 1 2",
    "chance": "0.0 0.1 0.5",
    "width": "1 2 3 4 7 8 16 17 32 33",
    "padding_mode": "'zeros' 'zeros' 'reflect' 'replicate' 'circular'",
    "pad_mode": "'reflect' 'replicate' 'circular'",
}
