"""The other ways to compute the same networks, each holding a copy of a fastcnn model's weights."""

import copy
import tempfile
import warnings
from collections.abc import Callable
from functools import partial
from importlib.util import find_spec
from pathlib import Path
from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor, nn

import fastcnn

TUTORIAL = "tutorial"
compile_networks = False  # set by --full: compiling them all takes several minutes


class _Peer(nn.Module):
    def __init__(self, model: fastcnn.TextCNN) -> None:
        super().__init__()
        own: Any = copy.deepcopy(model)
        self.embedding, self.static_embedding = own.embedding, own.static_embedding
        self.dropout, self.fc = own.dropout, own.fc
        self.weights = nn.ParameterList(self.arrange(conv.weight.data) for conv in own.convs)
        self.biases = nn.ParameterList(conv.bias for conv in own.convs)
        if self.embedding is not None:
            self.embedding.sparse = False
        self.train(model.training)

    def arrange(self, weight: Tensor) -> Tensor:
        return weight

    def scores(self, x: Tensor, weight: Tensor, bias: Tensor) -> Tensor:
        raise NotImplementedError

    def pool(self, scores: Tensor) -> Tensor:
        return F.max_pool1d(F.relu(scores), int(scores.size(2))).squeeze(2)

    def forward(self, inputs: Tensor | tuple[Tensor, Tensor]) -> Tensor:
        x, lengths = inputs if isinstance(inputs, tuple) else (inputs, None)
        x = fastcnn.reference.textcnn.embed_layers(x, self.embedding, self.static_embedding)
        features = []
        for weight, bias in zip(self.weights, self.biases, strict=True):
            scores = self.scores(x, weight, bias)
            if lengths is not None:
                last = (lengths - x.shape[1] + scores.shape[2] - 1).clamp(min=0)[:, None, None]
                scores = scores.masked_fill(torch.arange(scores.shape[2]).to(last) > last, -1)
            features.append(self.pool(scores))
        return self.fc(self.dropout(torch.cat(features, 1)))


class Tutorial(_Peer):
    """Conv2d over [B, 1, L, D], as the tutorials write it."""

    def scores(self, x: Tensor, weight: Tensor, bias: Tensor) -> Tensor:
        return F.conv2d(x.unsqueeze(1), weight, bias).squeeze(3)


class Conv1d(_Peer):
    def arrange(self, weight: Tensor) -> Tensor:
        return weight[:, 0].transpose(1, 2).contiguous()

    def scores(self, x: Tensor, weight: Tensor, bias: Tensor) -> Tensor:
        return F.conv1d(x.transpose(1, 2), weight, bias)


class ChannelsLast(_Peer):
    """Channels-last conv2d over [B, D, 1, L], with ReLU after the max."""

    def arrange(self, weight: Tensor) -> Tensor:
        return weight.permute(0, 3, 1, 2)

    def scores(self, x: Tensor, weight: Tensor, bias: Tensor) -> Tensor:
        return F.conv2d(x.unsqueeze(1).permute(0, 3, 1, 2), weight, bias).squeeze(2)

    def pool(self, scores: Tensor) -> Tensor:
        return F.relu(scores.max(dim=2).values if scores.requires_grad else scores.amax(dim=2))


def eager_forms(model: fastcnn.TextCNN) -> dict[str, nn.Module]:
    return {
        TUTORIAL: Tutorial(model),
        "Conv1d": Conv1d(model),
        "channels-last": ChannelsLast(model),
    }


def pytorch_forms(model: fastcnn.TextCNN) -> dict[str, Any]:
    return {**eager_forms(model), **compiled_form(ChannelsLast(model))}


def compiled_form(network: nn.Module) -> dict[str, Any]:
    return {"torch.compile": compiled(network)} if compile_networks else {}


def compiled(module: nn.Module, **options: Any) -> Any:
    torch._dynamo.config.recompile_limit = 256  # past the limit it would silently run eager
    return torch.compile(module, dynamic=False, fullgraph=True, **options)


def runtimes(module: nn.Module, example: Tensor) -> dict[str, Callable[[Tensor], Any]]:
    """ONNX Runtime and OpenVINO in float32 on torch's number of threads, if they are installed."""
    builders = {"ONNX Runtime": ("onnxruntime", _onnx_runtime), "OpenVINO": ("openvino", _openvino)}
    return _exported(module, example, builders)


def openvino_default(module: nn.Module, example: Tensor) -> dict[str, Callable[[Tensor], Any]]:
    """OpenVINO in the type that it chooses, which is bfloat16 where the processor has it."""
    build = partial(_openvino, precision=None)
    return _exported(module, example, {"OpenVINO's default": ("openvino", build)})


def _exported(module: nn.Module, example: Tensor, builders: dict[str, Any]) -> dict[str, Any]:
    installed = {name: build for name, (package, build) in builders.items() if find_spec(package)}
    if not installed or not find_spec("onnx"):
        return {}
    with tempfile.TemporaryDirectory() as folder, warnings.catch_warnings():
        warnings.simplefilter("ignore")
        path = Path(folder, "model.onnx")
        torch.onnx.export(module, (example,), path, input_names=["input"], dynamo=False)
        return {name: build(path) for name, build in installed.items()}


def _onnx_runtime(path: Path) -> Callable[[Tensor], Any]:
    import onnxruntime

    options = onnxruntime.SessionOptions()
    options.intra_op_num_threads = torch.get_num_threads()
    session = onnxruntime.InferenceSession(path, options, providers=["CPUExecutionProvider"])
    return lambda x: session.run(None, {"input": x.numpy()})[0]


def _openvino(path: Path, precision: str | None = "f32") -> Callable[[Tensor], Any]:
    import openvino

    settings = {
        **({"INFERENCE_PRECISION_HINT": precision} if precision else {}),
        "INFERENCE_NUM_THREADS": torch.get_num_threads(),
        "PERFORMANCE_HINT": "LATENCY",
    }
    model = openvino.Core().compile_model(path, "CPU", settings)
    request = model.create_infer_request()
    return lambda x: request.infer([x.numpy()], share_inputs=True, share_outputs=True)[0]
