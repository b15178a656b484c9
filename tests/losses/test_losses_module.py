"""The losses as PyTorch citizens: autograd, tracing, copying, and bad input."""

import copy
import pickle
import subprocess
import sys
from dataclasses import replace

import pytest
import torch
from loss_cases import DEVICES, UPSTREAM, assert_matches, exact_alignment, exact_mixed_gaussian, make_batch
from torch._functorch import config as functorch_config
from torch.autograd import forward_ad
from torch.utils.checkpoint import checkpoint

from common.losses import AlignmentLoss, GaussianTextLoss, LanguageLoss, build

on_devices = pytest.mark.parametrize("device", DEVICES)
on_backends = pytest.mark.parametrize("backend", ["fused", "torch"])


def leaves(batch):
    return batch.features.clone().requires_grad_(), batch.embeddings.clone().requires_grad_()


@on_devices
@pytest.mark.parametrize("rows", [21, 300])
def test_inputs_are_untouched_and_a_second_backward_is_equal(rows, device):
    batch = make_batch(rows).to(device)
    before, inputs, module = copy.deepcopy(batch), leaves(batch), batch.module("fused")
    total = 7 * sum(module(*inputs, batch.labels))
    first = torch.autograd.grad(total, inputs, retain_graph=True)
    module(inputs[0] + 1, inputs[1] + 1, batch.labels)  # must share no memory with the first call
    torch.testing.assert_close(torch.autograd.grad(total, inputs), first, rtol=0, atol=0)
    now = [*inputs, batch.labels, module.text, module.mean]
    torch.testing.assert_close(
        now, [before.features, before.embeddings, before.labels, before.text, before.mean], rtol=0, atol=0
    )


@on_devices
@on_backends
def test_only_what_is_used_gets_a_gradient(backend, device):
    batch = make_batch().to(device)
    module, (features, embeddings) = batch.module(backend), leaves(batch)
    (-0.5 * module(features, embeddings, batch.labels)[1]).backward()
    assert features.grad is None
    assert_matches([embeddings.grad.cpu()], batch.expected()[3:])
    assert [x.requires_grad for x in module(features, batch.embeddings, batch.labels)] == [True, False]
    with torch.inference_mode():
        values = module(features, embeddings, batch.labels, batch.text_rows)
    assert_matches([x.cpu() for x in values], batch.expected()[:2])


@on_devices
@pytest.mark.parametrize("reentrant", [False, True])
def test_activation_checkpointing(reentrant, device):
    batch = make_batch().to(device)
    inputs = leaves(batch)
    losses = checkpoint(batch.module("fused"), *inputs, batch.labels, batch.text_rows, use_reentrant=reentrant)
    (UPSTREAM[0] * losses[0] + UPSTREAM[1] * losses[1]).backward()
    assert_matches([x.grad.cpu() for x in inputs], batch.expected()[2:])


def test_double_backward_raises_on_the_op_and_works_in_pytorch():
    batch = make_batch(5, 4, 3, 2)
    features = batch.features.requires_grad_()
    with pytest.raises(RuntimeError, match='no double backward: use backend="torch"'):
        torch.autograd.grad(
            AlignmentLoss(batch.text, backend="fused")(features, batch.labels), features, create_graph=True
        )
    module = batch.module("torch")
    inputs = [x.detach().double().requires_grad_() for x in (batch.features, batch.embeddings)]
    assert torch.autograd.gradgradcheck(lambda *x: module(*x, batch.labels), inputs)


def test_float64_takes_the_pytorch_path_unless_the_op_is_demanded():
    batch = make_batch(dtype=torch.float64)
    torch.testing.assert_close(batch.run(batch.module("auto")), batch.expected(), rtol=1e-12, atol=1e-15)
    with pytest.raises(TypeError, match="float32, float16 or bfloat16"):
        batch.run(batch.module("fused"))


def op_arguments(batch, first=True, second=True):
    module, (features, embeddings) = batch.module("fused"), leaves(batch)
    return [
        *((features, batch.text_rows, module.text) if first else [None] * 3),
        False,
        *((embeddings, batch.labels, module.mean, module.var) if second else [None] * 4),
        module.tau,
    ]


@on_devices
@pytest.mark.parametrize(("first", "second"), [(True, True), (True, False), (False, True)])
def test_opcheck(first, second, device):
    arguments = op_arguments(make_batch(dtype=torch.bfloat16).to(device), first, second)
    torch.library.opcheck(torch.ops.langguide.losses.default, tuple(arguments))
    frozen = tuple(x.detach() if torch.is_tensor(x) else x for x in arguments)
    torch.library.opcheck(torch.ops.langguide.losses_and_gradients.default, frozen)
    gradient, weight = torch.ones(3, 5, device=device), torch.tensor(2.0, device=device)
    scaling = gradient if first else None, weight, torch.float32, gradient if second else None, weight, torch.float16
    torch.library.opcheck(torch.ops.langguide.scale.default, scaling)


@on_devices
@pytest.mark.parametrize(("backend", "compiler"), [("fused", "inductor"), ("torch", "aot_eager")])
@functorch_config.patch(enable_autograd_cache=False)  # its key cannot see csrc/ change
def test_compiles_to_one_graph_for_any_batch_size(backend, compiler, device):
    torch.compiler.reset()
    batch = make_batch(holes=True).to(device)
    compiled = torch.compile(batch.module(backend), fullgraph=True, dynamic=True, backend=compiler)
    alone = torch.compile(AlignmentLoss(batch.text, backend=backend), fullgraph=True, backend=compiler)
    assert_matches(batch.run(lambda f, e, y, rows: (alone(f, rows), compiled(f, e, y, rows)[1])), batch.expected())
    fewer = replace(batch, **{n: getattr(batch, n)[:12] for n in ("features", "embeddings", "labels", "text_rows")})
    for each in batch, fewer:
        assert_matches(each.run(compiled), each.expected())


@on_devices
@on_backends
def test_tables_follow_the_device_but_keep_their_precision(backend, device):
    batch = make_batch()
    model = torch.nn.ModuleList([batch.module(backend)]).to(device, torch.float16)
    assert model[0].backend == backend and not model.state_dict()
    assert {(x.device.type, x.dtype) for x in model.buffers()} == {(device, torch.float32)}
    assert_matches(batch.to(device).run(model[0]), batch.expected())


TABLES = "text", "mean", "var"
EDITS = {
    "in place": lambda module, name, new: getattr(module, name).copy_(new),
    "through data": lambda module, name, new: getattr(module, name).data.copy_(new),
    "assigned": setattr,
    "assigned in float64": lambda module, name, new: setattr(module, name, new.double()),
    "loaded": lambda module, name, new: torch.nn.ModuleList([module]).load_state_dict({f"0.{name}": new}),
    "loaded by assignment": lambda module, name, new: module.load_state_dict({name: new}, assign=True),
}


def with_other_tables(batch):
    return replace(batch, **{name: 1.5 * getattr(batch, name).flip(0) for name in TABLES})


@on_devices
@pytest.mark.parametrize("backend", ["auto", "torch"])
@pytest.mark.parametrize("edit", EDITS)
def test_a_changed_table_is_used(edit, backend, device):
    batch = make_batch().to(device)
    module, other = batch.module(backend), with_other_tables(batch)
    batch.run(module)
    for name in TABLES:
        EDITS[edit](module, name, getattr(other, name))
    assert_matches(batch.run(module), other.expected())
    assert not module.state_dict()


def test_a_compiled_module_sees_a_changed_table():
    torch.compiler.reset()
    batch = make_batch()
    module, other = batch.module("fused"), with_other_tables(batch)
    compiled = torch.compile(module, fullgraph=True, backend="aot_eager")
    batch.run(compiled)
    module.load_state_dict({name: getattr(other, name) for name in TABLES})
    assert_matches(batch.run(compiled), other.expected())


@on_devices
@on_backends
def test_probabilities_compile_to_one_graph(backend, device):
    torch.compiler.reset()
    batch = make_batch().mixed().to(device)
    assert_matches(
        batch.run(torch.compile(batch.module(backend), fullgraph=True, backend="aot_eager")), batch.expected()
    )


def test_a_state_dict_with_a_table_that_does_not_fit_is_refused():
    module = AlignmentLoss(torch.eye(3))
    with pytest.raises(RuntimeError, match="size mismatch for text"):
        module.load_state_dict({"text": torch.eye(4)})
    with pytest.raises(RuntimeError, match=r"Unexpected key.*mean"):
        module.load_state_dict({"mean": torch.eye(3)})
    assert not module.state_dict()


def test_a_table_that_comes_to_require_grad_gets_it():
    batch = make_batch()
    module, wide = AlignmentLoss(batch.text), batch.text.double().requires_grad_()
    module.text.requires_grad_()
    module(batch.features, batch.labels).backward()
    exact_alignment(batch.features.double(), batch.labels, wide).backward()
    assert_matches([module.text.grad], [wide.grad])


@on_devices
@pytest.mark.parametrize("rows", [21, 300])
def test_text_and_probabilities_that_need_a_gradient_get_it(rows, device):
    batch = make_batch(rows).mixed()
    wide = [x.double().requires_grad_() for x in (batch.text_rows @ batch.text, batch.labels + 0.01)]
    given = [x.detach().float().to(device).requires_grad_() for x in wide]
    exact_alignment(batch.features.double(), torch.arange(rows), wide[0]).backward()
    exact_mixed_gaussian(batch.embeddings.double(), wide[1], batch.mean, batch.var).backward()
    moved = batch.to(device)
    LanguageLoss(None, moved.mean, moved.var)(moved.features, moved.embeddings, moved.labels, text=given[0])[
        0
    ].backward()
    GaussianTextLoss(moved.mean, moved.var)(moved.embeddings, given[1]).backward()
    assert_matches([x.grad.cpu() for x in given], [x.grad for x in wide])


@pytest.mark.parametrize(
    ("table", "given", "message"),
    [
        (None, {"labels": torch.zeros(5).long()}, "no text for labels to pick from: call it with text="),
        (torch.eye(3), {}, "either labels"),
        (torch.eye(3), {"labels": torch.zeros(5).long(), "text": torch.ones(5, 3)}, "either labels"),
        (None, {"text": torch.ones(4, 3)}, r"expected text \[5, width\]"),
        (None, {"text": torch.ones(5, 3, device="meta")}, "text on meta"),
    ],
)
def test_bad_text_for_a_batch(table, given, message):
    with pytest.raises(ValueError, match=message):
        AlignmentLoss(table)(torch.ones(5, 4), **given)


@on_devices
@on_backends
@pytest.mark.parametrize("strict", [False, True])
def test_an_exported_program_needs_no_library_and_takes_any_batch_size(strict, backend, device):
    batch, rows = make_batch(holes=True).to(device), {0: torch.export.Dim("rows")}
    inputs = batch.features, batch.embeddings, batch.labels, batch.text_rows
    program = torch.export.export(batch.module(backend), inputs, dynamic_shapes=[rows] * 4, strict=strict)
    assert not any("langguide" in str(node.target) for node in program.graph.nodes)
    larger = replace(make_batch(300).to(device), **{name: getattr(batch, name) for name in TABLES})
    for each in batch, larger:
        assert_matches(each.run(program.module()), each.expected())


@pytest.mark.filterwarnings("ignore::torch.jit.TracerWarning", "ignore:.*torch.jit.trace")
def test_jit_trace():
    batch = make_batch()
    traced = torch.jit.trace(batch.module("fused"), (batch.features, batch.embeddings, batch.labels, batch.text_rows))
    assert "langguide::" not in str(traced.inlined_graph)
    assert_matches(batch.run(traced), batch.expected())


@on_devices
@on_backends
@pytest.mark.parametrize("rows", [21, 300])
class TestTransforms:
    @pytest.fixture
    def batch(self, rows, device):
        return make_batch(rows, holes=True).to(device)

    @pytest.fixture
    def total(self, batch, backend):
        module = batch.module(backend)

        def total(features, embeddings, labels=batch.labels, text_rows=batch.text_rows, tables=None):
            losses = torch.func.functional_call(module, tables or {}, (features, embeddings, labels, text_rows))
            return UPSTREAM[0] * losses[0] + UPSTREAM[1] * losses[1]

        return total

    def test_grad_and_jacrev(self, batch, total):
        for transform in torch.func.grad, torch.func.jacrev:
            found = transform(total, (0, 1))(batch.features, batch.embeddings)
            assert_matches([x.cpu() for x in found], batch.expected()[2:])

    def test_vmap_over_inputs_and_labels(self, batch, total):
        names = "features", "embeddings", "labels", "text_rows"
        other = replace(batch, **{name: getattr(batch, name).roll(1, 0) for name in names})
        stacked = [torch.stack([getattr(batch, name), getattr(other, name)]) for name in names]
        found = torch.func.vmap(torch.func.grad(total, (0, 1)))(*stacked)
        for index, each in enumerate([batch, other]):
            assert_matches([x[index].cpu() for x in found], each.expected()[2:])

    def test_forward_mode(self, batch, total):
        inputs, gradients = (batch.features, batch.embeddings), batch.expected()[2:]
        tangents = tuple((g / g.square().sum()).to(x) for g, x in zip(gradients, inputs))  # each adds 1 to the slope
        assert float(torch.func.jvp(total, inputs, tangents)[1]) == pytest.approx(2, rel=1e-4)
        with forward_ad.dual_level():
            slope = forward_ad.unpack_dual(total(*map(forward_ad.make_dual, inputs, tangents))).tangent
        assert float(slope) == pytest.approx(2, rel=1e-4)

    def test_functional_call_with_other_tables(self, batch, total):
        other, inputs = with_other_tables(batch), leaves(batch)
        found = torch.autograd.grad(total(*inputs, tables={name: getattr(other, name) for name in TABLES}), inputs)
        assert_matches([x.cpu() for x in found], other.expected()[2:])


def test_a_pickled_module_loads_the_op_in_a_new_process():
    batch = make_batch()
    code = "import pickle, sys; m, *x = pickle.load(sys.stdin.buffer); print(m.backend, float(m(*x)))"
    sent = pickle.dumps((GaussianTextLoss(batch.mean, batch.var), batch.embeddings, batch.labels))
    done = subprocess.run(
        [sys.executable, "-c", code], input=sent, capture_output=True, check=True, cwd=build.PACKAGE.parent
    )
    backend, loss = done.stdout.split()
    assert backend == b"fused" and float(loss) == pytest.approx(float(batch.expected()[1]), rel=1e-5)


@on_backends
def test_labels_of_any_integer_type(backend):
    batch = make_batch()
    narrow = replace(batch, labels=batch.labels.to(torch.uint8), text_rows=batch.text_rows.int())
    assert_matches(narrow.run(batch.module(backend)), batch.expected())


@on_backends
@pytest.mark.parametrize(("name", "count"), [("labels", 7), ("text_rows", 9)])
@pytest.mark.parametrize("label", [-1, 9, 2**40])
def test_a_label_out_of_range_is_named(label, name, count, backend):
    batch = make_batch(classes=7)
    getattr(batch, name)[-1] = label
    with pytest.raises(IndexError, match=f"label {label} is out of range for {count} text rows"):
        batch.run(batch.module(backend))


@on_backends
@pytest.mark.parametrize(
    ("name", "spoil", "error", "message"),
    [
        ("features", lambda x: x[None], ValueError, r"expected features \[N, width\]"),
        ("features", lambda x: x[:, :0], ValueError, r"expected features \[N, width\]"),
        ("features", lambda x: x.long(), TypeError, "floating-point features"),
        ("features", lambda x: x.to("meta"), ValueError, "features are on meta"),
        ("labels", lambda x: x[1:], ValueError, r"labels \[N\], not \[21, 36\] and \[20\]"),
        ("labels", lambda x: x.float(), TypeError, "integer labels"),
        ("labels", lambda x: torch.eye(9)[x].long(), ValueError, "Probabilities .* must be floating-point"),
        ("labels", lambda x: torch.ones(21, 24), ValueError, r"probabilities \[21, 9\].* goes in text="),
        ("embeddings", lambda x: x[:, 1:], ValueError, "width 19 but the text has 20"),
    ],
)
def test_bad_batches(name, spoil, error, message, backend):
    batch = make_batch()
    batch = replace(batch, **{name: spoil(getattr(batch, name))})
    with pytest.raises(error, match=message):
        batch.module(backend)(batch.features, batch.embeddings, batch.labels)


@pytest.mark.parametrize(
    ("change", "message"),
    [
        ({"text": torch.ones(3, 4, requires_grad=True)}, r"text.detach\(\)"),
        ({"text": torch.ones(4)}, r"text must have shape \[rows, width\]"),
        ({"var": torch.ones(3, 5)}, r"mean has shape \[3, 4\] but var has \[3, 5\]"),
        ({"backend": "cuda"}, "auto, fused, torch"),
        ({"normalize": "l2"}, "gram, cosine"),
        ({"tau": 0}, "positive"),
    ],
)
def test_bad_settings(change, message):
    with pytest.raises(ValueError, match=message):
        LanguageLoss(**dict.fromkeys(["text", "mean", "var"], torch.ones(3, 4)) | change)


@pytest.mark.parametrize(
    ("index", "spoil", "message"),
    [
        (1, lambda x: x[1:], "labels has shape"),
        (1, lambda x: x.int(), "Long"),
        (2, lambda x: x.clone().requires_grad_(), "give the text no gradient"),
        (6, lambda x: x[:, 1:], "mean has shape"),
        (7, lambda x: x[1:], "var has shape"),
        (7, lambda x: None, "var is missing"),
    ],
)
def test_the_bare_op_checks_what_it_reads(index, spoil, message):
    arguments = op_arguments(make_batch())
    arguments[index] = spoil(arguments[index])
    with pytest.raises((ValueError, RuntimeError), match=message):
        torch.ops.langguide.losses(*arguments)
