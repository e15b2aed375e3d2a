"""Wan VACE, which takes a control video, its mask and references."""

from dataclasses import replace

from latentprep.models.families import wan
from latentprep.models.family import Configs, Family
from latentprep.plan.references import ReferenceRule

PIPELINES = ("WanVACEPipeline",)


def describe(configs: Configs) -> Family:
    family = wan.describe(configs)
    references = ReferenceRule(fit="canvas", multiple=8)
    return replace(
        family,
        name="wan-vace",
        geometry=replace(family.geometry, references=references),
        takes_masked_control=True,
        is_told_by_vae=False,
    )
