import copy

import pytest
import torch

from common.model import avx512
from common.model.backbones import SmallImageResNet


def error(ours, exact):
    return ((ours - exact).norm() / exact.norm()).item()


@pytest.mark.parametrize("threads", [1, 2])
@pytest.mark.parametrize("stride", [1, 2])
@pytest.mark.parametrize("shape", [(3, 32, 16, 24), (5, 64, 8, 8), (9, 96, 32, 32), (52, 128, 8, 8)])
def test_the_convolution_and_its_gradients_match_float64(shape, stride, threads):
    torch.set_num_threads(threads)
    torch.manual_seed(0)
    conv = torch.nn.Conv2d(shape[1], 96, 3, stride, 1, bias=False)
    exact = copy.deepcopy(conv).double()
    x = torch.randn(shape, requires_grad=True)
    x64 = x.detach().double().requires_grad_()
    y, y64 = avx512.convolve(conv, x), exact(x64)
    above = torch.randn_like(y)
    y.backward(above)
    y64.backward(above.double())
    assert max(error(y, y64), error(x.grad, x64.grad), error(conv.weight.grad, exact.weight.grad)) < 1e-5


@pytest.mark.parametrize("threads", [1, 2])
def test_the_network_its_gradients_and_its_statistics_match_float64(threads):
    torch.set_num_threads(threads)
    torch.manual_seed(0)  # with about half of all seeds, rounding moves some ReLU's input across zero
    net = SmallImageResNet("BasicBlock", (2, 2, 2, 2), 32)
    for module in net.modules():
        if isinstance(module, torch.nn.BatchNorm2d):
            torch.nn.init.uniform_(module.weight, 0.5, 1.5)
            torch.nn.init.uniform_(module.bias, -0.5, 0.5)
    exact = copy.deepcopy(net).double()
    images = torch.randn(3, 3, 32, 32)
    y, y64 = net.forward_features(images), exact(images.double())
    above = torch.randn_like(y)
    y.backward(above)
    y64.backward(above.double())
    assert "NormAddRelu" in y.grad_fn.name()
    assert error(y, y64) < 1e-4
    assert max(error(a.grad, b.grad) for a, b in zip(net.parameters(), exact.parameters())) < 1e-4
    assert max(error(a.double(), b.double()) for a, b in zip(net.buffers(), exact.buffers())) < 1e-5
