"""These need the extra `torch-tests`. An export takes about a second, so there are few."""

import numpy as np
import onnxruntime
import pytest

import fewbits
from fewbits.staging import Stage
from quant.importers.formats import identify

torch = pytest.importorskip("torch")
nn, qat, data = torch.nn, torch.ao.quantization, torch.utils.data
pytestmark = pytest.mark.filterwarnings("ignore::DeprecationWarning", "ignore::UserWarning")

torch.manual_seed(0)
X, Y = torch.randn(40, 3, 8, 8), torch.randint(4, (40,))
IDS = torch.randint(9, (40, 6))


def classifier():
    torch.manual_seed(0)
    head = nn.Dropout(), nn.Flatten(), nn.Linear(288, 4)
    return nn.Sequential(nn.Conv2d(3, 8, 3), nn.BatchNorm2d(8), nn.ReLU(), *head)


def trained(bits):
    top = 2 ** (bits - 1) - 1
    fused = qat.FusedMovingAvgObsFakeQuantize
    weight = fused.with_args(
        observer=qat.MovingAveragePerChannelMinMaxObserver,
        **{"quant_min": -top, "quant_max": top, "dtype": torch.qint8},
        qscheme=torch.per_channel_symmetric,
    )
    model = qat.QuantWrapper(qat.fuse_modules_qat(classifier(), [["0", "1", "2"]]))
    model.qconfig = qat.QConfig(fused.with_args(quant_min=0, quant_max=2**bits - 1), weight)
    return qat.prepare_qat(model)


class Encoder(nn.Module):
    def __init__(self):
        super().__init__()
        self.table = nn.Embedding(9, 4)

    def forward(self, ids, mask=None, labels=None, scaled=False):
        assert labels is None
        states = self.table(ids) * (1 if mask is None else mask[..., None])
        return {"states": states, "pooled": states.mean(1), "cache": None}


def test_a_module_and_its_loader_become_a_file_and_the_module_stays_as_it_was(capfd):
    model = classifier()
    state = {name: values.clone() for name, values in model.state_dict().items()}
    result = fewbits.quantize(model, data.DataLoader(data.TensorDataset(X, Y), 16), effort="fast")
    assert model.training and all(map(torch.equal, model.state_dict().values(), state.values()))
    assert capfd.readouterr() == ("", "")
    assert result.report.outputs[0].accuracy is not None
    found, expected = fewbits.Runnable(result.model)(X), model.eval()(X).detach()
    np.testing.assert_allclose(found, expected, atol=0.1)


@pytest.mark.parametrize("bits", [8, 4])
def test_a_trained_module_becomes_integer_with_no_data(bits):
    model = trained(bits)
    model(X)
    result = fewbits.quantize(model, input_shapes={"X": [1, 3, 8, 8]}, strict_grids=True)
    assert {(node.num_bits, node.status) for node in result.report.fake_quants} == {(bits, "kept")}
    assert "float_op" not in {finding.code for finding in result.report.findings}
    expected = model.eval().apply(qat.disable_observer)(X).detach().numpy()
    steps = (fewbits.Runnable(result.model)(X) - expected) / float(
        model.module[5].activation_post_process.scale
    )
    assert np.abs(steps).max() < 1.01 and np.abs(steps).mean() < 0.2


def exported(model, samples=None, **shapes):
    with Stage() as stage:
        return stage.job(model, samples, None, shapes)[0].read_bytes()


@pytest.mark.parametrize(
    ("model", "samples", "expected"),
    [
        (classifier(), X.double().requires_grad_(), {"input": [1, 3, 8, 8]}),
        (classifier(), (X.bfloat16(), Y), {"input": [1, 3, 8, 8]}),
        (classifier(), data.TensorDataset(X, Y), {"input": [1, 3, 8, 8]}),
        (nn.DataParallel(classifier()), X.permute(0, 2, 3, 1), {"input": [1, 3, 8, 8]}),
        (classifier(), list(X), {"input": [1, 3, 8, 8]}),
        (classifier(), X.byte().numpy()[:, None], {"input": [1, 3, 8, 8]}),
        (nn.Linear(8, 2), X[:, 0], {"input": [1, 8, 8]}),
        (nn.Linear(8, 2), data.TensorDataset(X[:, 0]), {"input": [1, 8, 8]}),
        (nn.Linear(8, 2), data.DataLoader(X[:, 0, 0], 16), {"input": [1, 8]}),
        (Encoder(), data.DataLoader(data.TensorDataset(IDS, Y), 16), {"ids": [1, 6]}),
        (Encoder(), (IDS, IDS > 0), {"ids": [1, 6], "mask": [1, 6]}),
        (Encoder(), [((IDS, IDS > 0), Y)], {"ids": [1, 6], "mask": [1, 6]}),
        (Encoder(), [{"labels": Y, "mask": IDS, "ids": IDS}], {"ids": [1, 6], "mask": [1, 6]}),
    ],
)
def test_the_data_gives_the_arguments(model, samples, expected, monkeypatch):
    def stop(flat, examples, *_):
        assert {e.argument.name: list(e.values.shape) for e in examples} == expected
        raise RuntimeError("as expected")

    monkeypatch.setattr("fewbits.pytorch.export._write", stop)
    with pytest.raises(fewbits.InputError, match="as expected"):
        exported(model, samples)


def test_outputs_keep_their_keys_and_the_callers_code_stays_out():
    model = Encoder()
    content = exported(model, [{"ids": IDS[:4, :3]}, {"ids": IDS[:2, :3]}])
    [pooled] = onnxruntime.InferenceSession(content).run(["pooled"], {"ids": IDS[:1, :3].numpy()})
    np.testing.assert_allclose(pooled, model(IDS[:1, :3])["pooled"].detach(), atol=1e-6)
    assert b"self.table" not in content and __file__.encode() not in content


@pytest.mark.parametrize(
    ("model", "samples", "message"),
    [
        (classifier(), None, 'input_shapes={"input"'),
        (classifier(), X[:, :2], r"fails on input: float32\[1, 2, 8, 8\]"),
        (classifier().state_dict(), X, "load it into its module"),
        (Encoder(), [IDS, IDS[:, :5]], r"several sizes.*padding"),
        (trained(8), X, "has seen no data"),
    ],
)
def test_what_cannot_be_exported_is_explained(model, samples, message):
    with pytest.raises(fewbits.InputError, match=message):
        exported(model, samples)


def test_an_export_that_differs_from_the_module_is_refused():
    class Noisy(nn.Module):
        def forward(self, x):
            return x + torch.rand_like(x)

    with pytest.raises(fewbits.InputError, match="computes another"):
        exported(Noisy(), X)


def program():
    return torch.export.export(nn.Linear(8, 2), (X[0],))


@pytest.mark.parametrize(
    ("save", "message"),
    [
        (lambda path: torch.save(classifier().state_dict(), path), "checkpoint.*load_state_dict"),
        (lambda path: torch.save(X, path, _use_new_zipfile_serialization=False), "checkpoint"),
        (lambda path: torch.jit.script(nn.ReLU()).save(path), "TorchScript.*dynamo=False"),
        (lambda path: torch.export.save(program(), path), r"\.pt2.*torch.export.load"),
    ],
)
def test_pytorchs_files_are_named_with_the_lines_that_export_them(tmp_path, save, message):
    save(path := tmp_path / "model.pt2")
    with pytest.raises(fewbits.InputError, match=message):
        identify(path)
