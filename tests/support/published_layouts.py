"""Weights under the names that makers and ComfyUI give them, and a Hub cache without weights."""

import json
import re
import shutil

import torch

COMMIT = "c0ffee" + "0" * 34


def add_to_cache(cache, repository, folder):
    """Store a folder's configs and tokenizers as the Hub's client would."""
    root = cache / f"models--{repository.replace('/', '--')}"
    shutil.copytree(
        folder, root / "snapshots" / COMMIT, ignore=shutil.ignore_patterns("*.safetensors")
    )
    (root / "refs").mkdir()
    (root / "refs/main").write_text(COMMIT)


def shaken(network):
    """Give every tensor values of its own, so that two norms cannot change places unseen."""
    for tensor in network.state_dict().values():
        if tensor.is_floating_point():
            tensor.add_(torch.rand_like(tensor) / 20)
    return network.eval()


def renamed(tensors, *renames):
    def rename(name):
        for pattern, replacement in renames:
            name = re.sub(pattern, replacement, name)
        return name

    return {rename(name): tensor.contiguous().clone() for name, tensor in tensors.items()}


def under(prefix, tensors):
    return renamed(tensors, ("^", prefix))


def as_saved(network):
    return renamed(network.state_dict())


def as_ldm(vae):
    """CompVis' names, whose attention is made of convolutions."""
    tensors = renamed(
        vae.state_dict(),
        (r"down_blocks\.(\d)", r"down.\1"),
        (r"up_blocks\.(\d)", lambda match: f"up.{3 - int(match[1])}"),
        (r"mid_block\.resnets\.(\d)", lambda match: f"mid.block_{int(match[1]) + 1}"),
        (r"mid_block\.attentions\.0\.to_out\.0", "mid.attn_1.proj_out"),
        (r"mid_block\.attentions\.0\.(to_|group_)", "mid.attn_1."),
        ("resnets", "block"),
        (r"samplers\.0", "sample"),
        ("conv_shortcut", "nin_shortcut"),
        ("conv_norm_out", "norm_out"),
    )
    return {name: one[..., None, None] if one.ndim == 2 else one for name, one in tensors.items()}


def as_flux2(vae):
    return renamed(as_ldm(vae), ("^quant", "encoder.quant"), ("^post_", "decoder.post_"))


def as_wan_vae(vae):
    """The names in Wan's vae2_1.py or vae2_2.py, with two residual blocks a level."""
    if vae.config.get("is_residual"):
        levels = [
            (r"(down|up)_blocks\.(\d)\.resnets", r"\1samples.\2.\1samples"),
            (r"down_blocks\.(\d)\.downsampler", r"downsamples.\1.downsamples.2"),
            (r"up_blocks\.(\d)\.upsampler", r"upsamples.\1.upsamples.3"),
        ]
    else:
        levels = [
            ("down_blocks", "downsamples"),
            (r"up_blocks\.(\d)\.resnets\.(\d)", lambda m: f"upsamples.{4 * int(m[1]) + int(m[2])}"),
            (r"up_blocks\.(\d)\.upsamplers\.0", lambda m: f"upsamples.{4 * int(m[1]) + 3}"),
        ]
    places = {"norm1": 0, "conv1": 2, "norm2": 3, "conv2": 6}
    return renamed(
        vae.state_dict(),
        *levels,
        (r"mid_block\.resnets\.(\d)", lambda match: f"middle.{2 * int(match[1])}"),
        (r"mid_block\.attentions\.0", "middle.1"),
        (r"(norm|conv)[12]", lambda match: f"residual.{places[match[0]]}"),
        ("conv_shortcut", "shortcut"),
        ("norm_out", "head.0"),
        ("conv_out", "head.2"),
        ("conv_in|^quant_conv", "conv1"),
        ("post_quant_conv", "conv2"),
    )


def as_ltx_encoder(vae):
    """Lightricks numbers the pieces of 0.9.0's encoder in one row."""
    pieces = {"resnets": "{}.res_blocks", "downsamplers.0": "{}", "conv_out": "{}"}

    def number(match):
        place = 3 * int(match[1]) + list(pieces).index(match[2])
        return "down_blocks." + pieces[match[2]].format(min(place, 7 + (match[1] == "3")))

    return renamed(
        {name: one for name, one in vae.state_dict().items() if not name.startswith("decoder.")},
        (r"down_blocks\.(\d)\.(resnets|downsamplers\.0|conv_out)", number),
        (r"mid_block\.resnets", "down_blocks.9.res_blocks"),
        (r"latents_(mean|std)", r"per_channel_statistics.\1-of-means"),
    )


def as_comfy_t5(network):
    tensors = renamed(network.state_dict())
    del tensors["encoder.embed_tokens.weight"]
    return tensors


def as_wan_t5(network):
    """The names in Wan's t5.py."""
    return renamed(
        as_comfy_t5(network),
        ("shared", "token_embedding"),
        ("encoder.final_layer_norm", "norm"),
        ("encoder.block", "blocks"),
        (r"layer\.(\d)\.layer_norm", lambda match: f"norm{int(match[1]) + 1}"),
        ("layer.0.SelfAttention.relative_attention_bias", "pos_embedding.embedding"),
        ("layer.0.SelfAttention", "attn"),
        ("layer.1.DenseReluDense", "ffn"),
        ("wi_0", "gate.0"),
        ("wi_1", "fc1"),
        ("wo", "fc2"),
    )


def as_comfy_llm(network, left_out="lm_head|vision_tower|projector"):
    kept = {
        name: one for name, one in network.state_dict().items() if not re.search(left_out, name)
    }
    return renamed(kept, (r"^(model\.)?language_model", "model"), (r"^model\.visual", "visual"))


def as_clip(network):
    """With the prefix that transformers 5 dropped, and the ids that older ones saved."""
    tensors = renamed(network.state_dict(), (r"^(?!text_)", "text_model."))
    return tensors | {"text_model.embeddings.position_ids": torch.arange(77)[None]}


def as_open_clip(network):
    tensors = renamed(
        network.state_dict(),
        (r"^text_model\.", ""),
        (r"embeddings\.position_embedding\.weight", "positional_embedding"),
        (r"embeddings\.", ""),
        ("encoder.layers", "transformer.resblocks"),
        ("final_layer_norm", "ln_final"),
        ("layer_norm", "ln_"),
        ("fc1", "c_fc"),
        ("fc2", "c_proj"),
        ("self_attn", "attn"),
    )
    for name in [name for name in tensors if ".q_proj." in name]:
        parts = [tensors.pop(name.replace("q_proj", f"{part}_proj")) for part in "qkv"]
        tensors[name.replace("q_proj.", "in_proj_")] = torch.cat(parts)
    tensors["text_projection"] = tensors.pop("text_projection.weight").T.contiguous()
    return tensors | {"logit_scale": torch.tensor(4.6)}


def as_bytes(value):
    return torch.tensor(list(json.dumps(value).encode()), dtype=torch.uint8)


def as_scaled_fp8(tensors):
    """ComfyUI's older layout. Returns it, and the weights that it stands for."""
    stored, meant = {"scaled_fp8": torch.zeros(2).to(torch.float8_e4m3fn)}, {}
    for name, tensor in tensors.items():
        stored[name] = meant[name] = tensor
        if re.search(r"\.([qkvo]|w[io]\w*)\.weight", name):
            scale = tensor.abs().max() / 448
            stored[name] = (tensor / scale).to(torch.float8_e4m3fn)
            stored[name.replace(".weight", ".scale_weight")] = scale
            meant[name] = stored[name].float() * scale
    return stored | {"spiece_model": as_bytes("a tokenizer")}, meant
