"""Quantised checkpoints, packed or unpacked by each format's own tool.

A packer takes a float32 weight, and returns the module's tensors and the weight they stand for.
"""

import functools
import importlib.util
import math
import sys
import zlib
from pathlib import Path
from unittest import mock

import pytest
import torch

from tests.support.checkpoints import random_weights, write_model


@functools.cache
def _leaf(package, path, *absent, **given):
    """One file of a package, whose other parts need far more than torch."""
    spec = importlib.util.find_spec(package)
    if spec is None:
        pytest.skip(f"{package} is not installed; see tests/makers.txt")
    name = f"{package}.{path.replace('/', '.')}"
    file = Path(spec.submodule_search_locations[0], f"{path}.py")
    leaf = importlib.util.module_from_spec(importlib.util.spec_from_file_location(name, file))
    stand_ins = {module: mock.MagicMock(**given) for module in absent}
    sys.modules.update(stand_ins)
    try:
        leaf.__spec__.loader.exec_module(leaf)
    finally:
        for module in stand_ins:
            del sys.modules[module]
    return leaf


def _grid(weight, bits, group, least_zero=0):
    """Scales and zeros [N, groups] that differ from group to group, with every zero among them."""
    shape = (weight.shape[0], 1 if group == -1 else math.ceil(weight.shape[1] / group))
    scales = weight.std() * (0.6 + torch.rand(shape)) * 6 / 2**bits
    return scales, torch.randint(least_zero, 2**bits, shape)


def _awq_words(codes):
    """[N, K] to [K, N / 8]."""
    shifts = 4 * torch.tensor([0, 4, 1, 5, 2, 6, 3, 7])
    return (codes.T.long().unflatten(1, (-1, 8)) << shifts).sum(-1).int()


def awq(weight, group=64):
    scales, zeros = _grid(weight, 4, group)
    codes = weight.unflatten(1, (-1, group)) / scales[..., None] + zeros[..., None]
    tensors = {
        "qweight": _awq_words(codes.round().clamp(0, 15).flatten(1)),
        "qzeros": _awq_words(zeros),
        "scales": scales.T.contiguous().half(),
    }
    unpack = _leaf("awq", "utils/packing_utils").dequantize_gemm
    values = unpack(tensors["qweight"], tensors["qzeros"], tensors["scales"].float(), 4, group)
    return tensors, values.T


def gptq(weight, bits=4, group=64, version=1, borrow=False):
    """By AutoRound's packers. With `borrow`, v1 is made from v2 as GPTQModel does it."""
    less_one = version == 1 and not borrow
    absent = ("auto_round", "auto_round.utils", "auto_round.utils.bit_packing")
    absent += ("auto_round_extension.torch.qlinear_torch",) * less_one
    module = _leaf(
        "auto_round_extension",
        "torch/qlinear_torch_zp" if less_one else "torch/qlinear_torch",
        *absent,
        GenericBitPackingMixin=type("Mixin", (), {}),
        SUPPORTED_BITS=(4, 8),
        requires_generic_bit_packing=lambda _: False,
        get_packing_device=lambda _: "cpu",
    )
    outputs, inputs = weight.shape
    scales, zeros = _grid(weight, bits, group, least_zero=int(less_one))
    scales = scales.half().float()
    dense = torch.nn.Linear(inputs, outputs, bias=False)
    dense.weight.data = weight
    layer = module.QuantLinear(bits, group, inputs, outputs, bias=False)
    layer.device = "cpu"
    layer.pack_248_bits(dense, scales, zeros)
    tensors = {name: getattr(layer, name).clone() for name in ("qweight", "qzeros", "scales")}
    tensors["g_idx"] = torch.arange(inputs, dtype=torch.int32) // layer.group_size
    if borrow:
        tensors["qzeros"] -= 0x11111111 if bits == 4 else 0x01010101
    scales, zeros = scales[:, tensors["g_idx"]], zeros[:, tensors["g_idx"]]
    return tensors, ((weight / scales + zeros).round().clamp(0, 2**bits - 1) - zeros) * scales


def compressed(weight, form, scale_type=torch.bfloat16, **arguments):
    pytest.importorskip("compressed_tensors")
    from compressed_tensors.compressors import BaseCompressor
    from compressed_tensors.compressors.nvfp4.helpers import unpack_fp4_from_uint8
    from compressed_tensors.quantization import QuantizationArgs, QuantizationScheme

    weights = QuantizationArgs(**arguments)
    scheme = QuantizationScheme(targets=["Linear"], weights=weights)
    tool = BaseCompressor.get_value_from_registry(form)
    bits = weights.num_bits
    scales, zeros = _grid(weight, bits, weights.group_size or -1)
    if weights.strategy == "tensor":
        scales = scales[0]
    if weights.strategy == "block":
        sides = zip(weight.shape, weights.block_structure, strict=True)
        scales = scales[0] * (1 + torch.rand([math.ceil(size / side) for size, side in sides]))
    state = {"weight": weight, "weight_scale": scales.to(scale_type)}
    if not weights.symmetric:
        state["weight_zero_point"] = (zeros - 2 ** (bits - 1)).to(torch.int8)
    if form == "nvfp4-pack-quantized":
        overall = 100 * (1 + torch.rand(1)) / scales.max()
        narrow = (scales * overall).to(torch.float8_e4m3fn).float()
        tensors = tool.compress(
            state | {"weight_scale": narrow, "weight_global_scale": overall}, scheme
        )
        values = unpack_fp4_from_uint8(tensors["weight_packed"], *weight.shape, torch.float32)
        return tensors, values * narrow.repeat_interleave(16, 1) / overall
    tensors = tool.compress(state, scheme)
    wide = tensors | {"weight_scale": tensors["weight_scale"].float()}
    return tensors, tool.decompress(wide, scheme)["weight"]


def modelopt_nvfp4(weight):
    parts = ("", ".backends.utils", ".qtensor.base_qtensor", ".utils", ".utils.numeric_utils")
    absent = (f"modelopt.torch.quantization{part}" for part in parts)
    module = _leaf(
        "modelopt", "torch/quantization/qtensor/nvfp4_tensor", *absent, BaseQuantizedTensor=object
    )
    outputs, inputs = weight.shape
    tensors = {
        "weight": torch.randint(256, (outputs, inputs // 2), dtype=torch.uint8),
        "weight_scale": (40 + 80 * torch.rand(outputs, inputs // 16)).to(torch.float8_e4m3fn),
        "weight_scale_2": weight.std() * (0.6 + torch.rand(())) / 260,
        "input_scale": torch.tensor(0.5),
    }
    packed = module.NVFP4QTensor()
    packed.metadata, packed._quantized_data = {"shape": weight.shape}, tensors["weight"]
    scales = {"scale": tensors["weight_scale"], "double_scale": tensors["weight_scale_2"]}
    return tensors, packed.dequantize(torch.float32, block_sizes={-1: 16}, **scales)


def float8_by_tensor(weight):
    scale = weight.abs().max() * (1 + torch.rand(())) / 448
    codes = (weight / scale).to(torch.float8_e4m3fn)
    return {"weight": codes, "weight_scale": scale}, codes.float() * scale


def quantize(config, packer_for):
    """The tensors to publish, and the float32 weights. `packer_for(module)` may give None."""
    published, dense = {}, {}
    for name, weight in random_weights(config).items():
        module = name.removesuffix(".weight")
        if pack := weight.dim() == 2 and packer_for(module):
            torch.manual_seed(zlib.crc32(name.encode()))
            tensors, values = pack(weight)
            published |= {f"{module}.{part}": value.contiguous() for part, value in tensors.items()}
            dense[name] = values.float().contiguous()
        else:
            published[name] = weight.bfloat16()
            dense[name] = published[name].float()
    return published, dense


def write_pair(folder, config, scheme, packer_for):
    """The folders of the quantised model, and of the same weights dequantised."""
    published, dense = quantize(config, packer_for)
    described = config | {"quantization_config": scheme}
    return (
        write_model(folder / "published", described, published, dtype=None, files=2),
        write_model(folder / "reference", config, dense, dtype=None),
    )
