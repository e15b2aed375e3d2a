"""What differs between model families, as plain data. Everything else is shared."""

from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass, field, replace
from typing import TYPE_CHECKING, Any, Literal

from latentprep.core.hashing import fields_for_key
from latentprep.plan.geometry import Geometry

if TYPE_CHECKING:
    from latentprep.models.encoder import Tensors

Config = Mapping[str, Any]


@dataclass(frozen=True, kw_only=True)
class Configs:
    """A checkpoint's small files. All are empty when a family is named without a model."""

    pipeline: Config = field(default_factory=dict)  # model_index.json
    vae: Config = field(default_factory=dict)
    read: Callable[[str], Config] = lambda _: {}  # any other, by its path; empty if it is absent


@dataclass(frozen=True, kw_only=True, slots=True)
class Template:
    text: str  # with {} for the caption
    dropped_tokens: int  # at the start of the output


@dataclass(frozen=True, kw_only=True, slots=True)
class TextRecipe:
    """How a pipeline uses one text encoder."""

    network: str  # a class in transformers
    number: int = 1  # 2 is the one in text_encoder_2
    max_tokens: int | None = None  # None for CLIP, whose length is fixed by its checkpoint
    masked: bool = False  # whether the encoder is told where the padding is
    # Skipped where it changes nothing, and computed where it changes only the real tokens.
    padding: Literal["stored", "computed", "skipped"]
    layer: int | None = -1  # of hidden_states, with -1 after the final norm; None takes no sequence
    pooled: Literal["pooler_output", "text_embeds"] | None = None
    cleaning: Literal["wan", "pixart", "llamagen"] | None = None
    template: Template | None = None
    image_template: Template | None = None
    tokenizer: str = "AutoTokenizer"

    def for_key(self) -> dict[str, Any]:
        values = fields_for_key(
            self,
            "network number max_tokens masked padding layer pooled cleaning template "
            "image_template tokenizer",
        )
        for name in ("template", "image_template"):
            values[name] = values[name] and fields_for_key(values[name], "text dropped_tokens")
        return values

    @property
    def suffix(self) -> str:
        return f"_{self.number}" if self.number > 1 else ""

    @property
    def is_t5(self) -> bool:
        """The others are causal, so no caption's tokens see the padding, masked or not."""
        return self.network.endswith("T5EncoderModel")

    @property
    def is_clip(self) -> bool:
        return self.network.startswith("CLIP")

    def with_mask(self, masked: bool, denoiser_takes_mask: bool) -> "TextRecipe":
        if self.padding == "stored" or not (masked or denoiser_takes_mask):
            return replace(self, masked=masked, padding="stored")
        return replace(self, masked=masked, padding="skipped" if masked else "computed")


@dataclass(frozen=True, slots=True)
class Scaling:
    """The denoiser takes (z - shift) * scale. A list has a value for each channel."""

    shift: float | list[float]
    scale: float | list[float]

    @classmethod
    def per_channel(
        cls, mean: Sequence[float], std: Sequence[float], factor: float = 1
    ) -> "Scaling":
        return cls(list(mean), [factor / value for value in std])

    @classmethod
    def from_config(cls, vae: Config, default_factor: float = 1.0) -> "Scaling":
        factor = vae.get("scaling_factor", default_factor)
        if vae.get("latents_mean") and vae.get("latents_std"):
            return cls.per_channel(vae["latents_mean"], vae["latents_std"], factor)
        return cls(vae.get("shift_factor") or 0.0, factor)


@dataclass(frozen=True, kw_only=True)
class Family:
    name: str
    geometry: Geometry
    vae_class: str  # in diffusers
    spatial_stride: int
    channels: int
    scaling: Scaling | None  # None if the VAE's weights hold it, as latents_mean and latents_std
    text: tuple[TextRecipe, ...]  # in the order in which they run
    # From each one's `sequence` and `pooled` to the row's. By default both are joined on width.
    join_text: Callable[[Sequence["Tensors"]], "Tensors"] | None = None
    denoiser_takes_mask: bool = False
    first_frame: Literal["alone", "grey clip"] = "alone"  # how it is encoded for conditioning
    samples_first_frame: bool = True  # otherwise the denoiser is conditioned on its mean
    window_frames: int | None = None  # if diffusers encodes a longer clip in separate windows
    has_image_encoder: bool = False
    token_doubt: str | None = None  # why the recipe's token count is only a guess
    latent_notes: Config = field(default_factory=dict)  # further facts for dataset_info.json
    text_notes: Config = field(default_factory=dict)

    def latent_format(self) -> Config:
        """Return what dataset_info.json says of the latents, but for the scaling's values."""
        return {
            "axes": ["2C", "f", "h", "w"],
            "content": "raw mean, then raw log-variance",
            "channels": self.channels,
            "spatial_stride": self.spatial_stride,
            "temporal_stride": self.geometry.temporal_stride,
            "denoiser_input": "(sample - shift) * scale",
            "first_frame": self.first_frame,
            "samples_first_frame": self.samples_first_frame,
            **self.latent_notes,
        }


def still_family(name: str, configs: Configs, *, patch: int, **fields: Any) -> Family:
    """Describe a family whose VAE is AutoencoderKL."""
    stride = 2 ** (len(configs.vae.get("block_out_channels", range(4))) - 1)
    geometry = Geometry(
        size_multiple=stride * patch, conditions_on_size=fields.pop("conditions_on_size", False)
    )
    return Family(
        name=name,
        geometry=geometry,
        vae_class="AutoencoderKL",
        spatial_stride=stride,
        channels=configs.vae.get("latent_channels", 4),
        scaling=Scaling.from_config(configs.vae, 0.18215),
        **fields,
    )
