"""What only a real GPU can show. The other loss tests also run on one where it is present."""

import pytest
import torch
from loss_cases import assert_matches, make_batch

pytestmark = pytest.mark.skipif(not torch.cuda.is_available(), reason="no GPU")
at_each_path = pytest.mark.parametrize(
    "shape",
    [(128, 512, 384, 100), (300, 512, 64, 500), (1500, 128, 64, 5000), (5000, 64, 256, 10)],
    ids=["cuda, two launches", "cuda, N x N", "cuda, linear", "cuda, linear with few classes"],
)


def prepared(shape, mixed=False):
    """A batch, and a step that leaves its results on the GPU."""
    batch = make_batch(*shape)
    batch = (batch.mixed() if mixed else batch).to("cuda")
    module = batch.module("fused")

    def step():
        inputs = batch.features.detach().requires_grad_(), batch.embeddings.detach().requires_grad_()
        losses = module(*inputs, batch.labels, batch.text_rows)
        return [x.detach() for x in (*losses, *torch.autograd.grad(3 * losses[0] - 0.5 * losses[1], inputs))]

    return batch, step


@at_each_path
def test_results_repeat_exactly(shape):
    _, step = prepared(shape)
    first = step()
    for _ in range(20):
        torch.testing.assert_close(step(), first, rtol=0, atol=0)


@at_each_path
def test_a_side_stream_sees_its_own_writes(shape):
    batch, step = prepared(shape)
    torch.cuda.synchronize()
    with torch.cuda.stream(torch.cuda.Stream()):
        torch.cuda._sleep(100_000_000)  # a kernel on another stream would overtake the next two lines
        batch.features.add_(1)
        batch.embeddings.add_(1)
        results = step()
    torch.cuda.synchronize()
    assert_matches([x.cpu() for x in results], batch.expected())


def captured(step):
    graph, side = torch.cuda.CUDAGraph(), torch.cuda.Stream()
    side.wait_stream(torch.cuda.current_stream())
    with torch.cuda.stream(side):
        step()
    with torch.cuda.graph(graph, stream=side):
        return graph, step()


@at_each_path
def test_a_cuda_graph_replays_it_on_new_inputs(shape):
    batch, step = prepared(shape)
    graph, results = captured(step)
    batch.features.add_(1)
    batch.labels[::2] = batch.text_rows[::3] = -100
    graph.replay()
    assert_matches([x.cpu() for x in results], batch.expected())


def test_a_cuda_graph_replays_it_on_new_probabilities():
    batch, step = prepared((64, 128, 64, 10), mixed=True)
    graph, results = captured(step)
    for probabilities in batch.labels, batch.text_rows:
        probabilities.copy_(probabilities.flip(0))
    graph.replay()
    assert_matches([x.cpu() for x in results], batch.expected())


@at_each_path
@pytest.mark.skipif(torch.cuda.device_count() < 2, reason="one GPU")
def test_a_gpu_that_is_not_the_current_one(shape):
    batch = make_batch(*shape).to("cuda:1")
    assert_matches(batch.run(batch.module("fused")), batch.expected())
    assert torch.cuda.current_device() == 0


@at_each_path
def test_a_label_out_of_range_gives_nan(shape):
    batch, step = prepared(shape)
    batch.labels[0] = batch.text_rows[0] = 2**40
    assert all(loss.isnan() for loss in step()[:2])


@at_each_path
def test_tf32_stays_close(shape):
    batch, before = make_batch(*shape), torch.get_float32_matmul_precision()
    torch.set_float32_matmul_precision("high")
    try:
        moved = batch.to("cuda")
        assert_matches(moved.run(moved.module("fused")), batch.expected(), 2e-2)
    finally:
        torch.set_float32_matmul_precision(before)
