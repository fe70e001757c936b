"""Selects the input of a run from the survey of its images: for `--model auto` also the backbone."""

from dataclasses import dataclass, replace
from typing import Any

from partrain.data.preprocessing import ImageSurvey, InputRule, ResizeRule
from partrain.errors import InputError
from partrain.models import presets
from partrain.shapes import Shape
from partrain.store.checkpoint import Checkpoint
from partrain.training.options import OptionValues

_MODES: dict[str, Any] = {"crop": "center_crop", "squash": "squash", "pad": "pad"}
RESIZE_CHOICES = {mode: choice for choice, mode in _MODES.items()}
"""The value of --resize for each `ResizeRule.mode`."""


@dataclass(frozen=True)
class InputSelector:
    """The input policy of a new run with the options `values`. `base` is the model that --model names, if any."""

    values: OptionValues
    base: Checkpoint | None
    is_auto: bool
    """Whether a pretrained backbone may be selected."""
    needs_whole_image: bool
    """Whether a crop would falsify the targets: positions and sizes under regression, or a label near the edge."""

    def select_backbone(self, survey: ImageSurvey) -> presets.Backbone | None:
        """Return the backbone that `--model auto` starts from, or None for random weights or another model."""
        shape = self._get_explicit_shape(survey.channels)
        side = min(survey.height, survey.width)
        if not self.is_auto or (shape and min(shape[1:]) < presets.MIN_PRETRAINED_SIDE):
            return None
        backbone = presets.select_backbone(survey.sample_count, side)
        return presets.SEGMENTATION_BACKBONE if backbone and survey.has_masks else backbone

    def select_input(self, survey: ImageSurvey) -> InputRule | None:
        """Return the shape and resize rule for the images of `survey`, or None to leave them to the reader."""
        base, channels = self.base, survey.channels
        if base and base.is_run and (channels, base.graph.input_shape.channels) == (1, 3):
            # A gray image is repeated for a color run. Other channel counts change the first convolution.
            channels = 3
        if survey.has_masks:
            if "resize" in self.values:
                raise InputError(
                    f"--resize {self.values['resize']} does not apply to segmentation, which trains on crops at the "
                    "images' own resolution. Remove it; --resolution sets the size of a crop."
                )
            size = (min(side, presets.MAX_CROP_SIDE) for side in (survey.height, survey.width))
            if base and base.task.is_dense:
                size = (side for side in base.graph.input_shape[1:])
            return InputRule(self._get_explicit_shape(channels) or Shape(channels, *size))
        if base and base.is_run:
            shape, rule = base.graph.input_shape._replace(channels=channels), base.preparation.resize_rule
        elif base:
            shape = base.graph.input_shape._replace(channels=channels)
            rule = replace(base.preparation.resize_rule, mode=self._select_mode(survey), crop_fraction=1.0)
        elif backbone := self.select_backbone(survey):
            shape, rule = (
                Shape(channels, backbone.resolution, backbone.resolution),
                ResizeRule(self._select_mode(survey)),
            )
        elif "resize" not in self.values and "resolution" not in self.values:
            return None
        elif explicit_shape := self._get_explicit_shape(channels):
            shape, rule = explicit_shape, ResizeRule()
        else:
            raise InputError(f"--resize {self.values['resize']} needs a size. Pass --resolution or --shape.")
        if "resize" in self.values:
            rule = replace(rule, mode=_MODES[self.values["resize"]])
        return InputRule(self._get_explicit_shape(channels) or shape, rule)

    def _get_explicit_shape(self, channel_count: int) -> Shape | None:
        shape: Shape | None = self.values.get("shape")
        if side := self.values.get("resolution"):
            return Shape(shape.channels if shape else channel_count, side, side)
        return shape

    def _select_mode(self, survey: ImageSurvey) -> Any:
        # Images of one aspect ratio are all distorted alike, so squashing them loses nothing.
        return "squash" if self.needs_whole_image or survey.has_uniform_aspect else "center_crop"
