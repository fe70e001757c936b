"""Models that PyTorch's two exporters write, against PyTorch."""

import pytest

from partrain.models.pretrained import find_head
from partrain.models.sources import load_pretrained_model
from partrain.shapes import Shape
from tests.pretrained.helpers import assert_close, create_images, run_graph

timm = pytest.importorskip("timm")
pytest.importorskip("onnxscript")

import torch  # noqa: E402
from torch import nn  # noqa: E402

from tests.pretrained.torch_helpers import randomize_weights, run_module  # noqa: E402

pytestmark = pytest.mark.filterwarnings("ignore::DeprecationWarning", "ignore::FutureWarning", "ignore::UserWarning")

SHAPE = Shape(3, 64, 64)


def create_yolo_unit(input_count, output_count, kernel_size=1, stride=1):
    convolution = nn.Conv2d(input_count, output_count, kernel_size, stride, kernel_size // 2, bias=False)
    return nn.Sequential(convolution, nn.BatchNorm2d(output_count), nn.SiLU())


class YoloClassifier(nn.Module):
    """The operators of YOLOv8-classify: a stage that splits and concatenates its channels, and a final softmax."""

    def __init__(self):
        super().__init__()
        self.stem = nn.Sequential(create_yolo_unit(3, 16, 3, 2), create_yolo_unit(16, 32))
        self.bottleneck = nn.Sequential(create_yolo_unit(16, 16, 3), create_yolo_unit(16, 16, 3))
        self.head = nn.Sequential(
            create_yolo_unit(48, 32), nn.AdaptiveAvgPool2d(1), nn.Flatten(), nn.Dropout(), nn.Linear(32, 7)
        )
        self.output = nn.Softmax(1)

    def forward(self, x):
        first, second = self.stem(x).chunk(2, 1)
        return self.output(self.head(torch.cat([first, second, second + self.bottleneck(second)], 1)))


class HandwrittenClassifier(nn.Module):
    """A layer norm as arithmetic, a gate with expand_as, views by x.size(), and several activations in sequence."""

    def __init__(self):
        super().__init__()
        self.convolution, self.gate, self.head = nn.Conv2d(3, 8, 3, dilation=2), nn.Linear(8, 8), nn.Linear(8, 7)
        self.scale, self.bias = nn.Parameter(torch.ones(8)), nn.Parameter(torch.zeros(8))
        self.activations = nn.Sequential(nn.GELU("tanh"), nn.Hardswish(), nn.LeakyReLU(0.2), nn.ReLU6())

    def forward(self, x):
        x = nn.functional.max_pool2d(self.convolution(x).relu(), 3, 2, ceil_mode=True)
        mean = x.mean(1, keepdim=True)
        x = (x - mean) / torch.sqrt((x - mean).pow(2).mean(1, keepdim=True) + 1e-3)
        x = self.activations(self.scale[:, None, None] * x + self.bias[:, None, None])
        x = nn.functional.interpolate(nn.functional.avg_pool2d(x, 3, 2, 1), scale_factor=2)
        x = self.gate(x.mean((2, 3))).sigmoid().view(x.size(0), 8, 1, 1).expand_as(x) * x
        return self.head(nn.functional.adaptive_avg_pool2d(x, 1).view(x.size(0), -1))


MODULES = {
    "regnet": lambda: timm.models.RegNet(
        timm.models.regnet.RegNetCfg(depth=7, w0=8, wa=10, wm=2, group_size=8, se_ratio=0.25), num_classes=7
    ),
    "densenet": lambda: timm.create_model("densenet121", block_config=(2, 2), growth_rate=8, num_classes=7),
    "convnext": lambda: timm.create_model("convnext_tiny", depths=(1, 1, 1, 1), dims=(8, 16, 24, 32), num_classes=7),
    "yolo": YoloClassifier,
    "handwritten": HandwrittenClassifier,
}
EXPORTERS = {
    "dynamo": {"dynamo": True, "dynamic_shapes": ({0: "batch"},)},
    "legacy": {"dynamo": False, "input_names": ["images"], "dynamic_axes": {"images": {0: "batch"}}},
    "opset_13": {"dynamo": False, "opset_version": 13},
}


@pytest.mark.parametrize("exporter", EXPORTERS)
@pytest.mark.parametrize("name", MODULES)
def test_import_has_the_logits_of_pytorch_at_any_size(tmp_path, name, exporter):
    module, path = randomize_weights(MODULES[name](), SHAPE), tmp_path / "model.onnx"
    torch.onnx.export(module, (torch.from_numpy(create_images(SHAPE)),), path, verbose=False, **EXPORTERS[exporter])
    module.output = nn.Identity()
    model = load_pretrained_model(str(path))
    assert model.graph.input_shape == SHAPE
    assert find_head(model.graph) is model.graph.nodes[-1]
    for shape in (SHAPE, Shape(3, 96, 75)):
        adapted, images = model.adapt(shape), create_images(shape)
        assert_close(run_graph(adapted.graph, adapted.weights, images), run_module(module, images))
