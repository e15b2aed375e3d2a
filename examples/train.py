"""Train a tiny video transformer on a cache, with checkpoints that resume exactly.

After scripts/demo.sh, with latentprep installed:

    torchrun --standalone --nproc_per_node=2 examples/train.py demo/out demo/run
    torchrun --standalone --nproc_per_node=2 examples/train.py demo/out demo/run --resume 20
"""

import argparse
import json
import os
from pathlib import Path
from typing import Any

import torch
import torch.distributed as dist
import torch.distributed.checkpoint as dcp
from diffusers import DDPMScheduler, WanTransformer3DModel
from torch.distributed.checkpoint.state_dict import get_state_dict, set_state_dict

from latentprep import TrainingLoader

GRAD_ACCUM_STEPS = 2
SCHEDULER = DDPMScheduler()


def tiny_transformer(cache: Path) -> Any:
    info = json.loads((cache / "dataset_info.json").read_text())
    return WanTransformer3DModel(
        in_channels=info["latents"]["channels"],
        out_channels=info["latents"]["channels"],
        text_dim=info["text"]["width"],
        num_layers=1,
        num_attention_heads=4,
        attention_head_dim=24,
        ffn_dim=96,
    )


def denoising_losses(model: Any, batch: dict[str, Any], device: torch.device) -> torch.Tensor:
    latents = batch["latents"]  # [B, C, f, h, w], already scaled
    # Drawn from each sample's seed, so that a checkpoint needs no generator's state.
    generators = [torch.Generator().manual_seed(seed) for seed in batch["seeds"].tolist()]
    noise = torch.stack([torch.randn(latents.shape[1:], generator=g) for g in generators])
    times = torch.stack([torch.randint(len(SCHEDULER), (), generator=g) for g in generators])
    noisy, text = SCHEDULER.add_noise(latents, noise, times), batch["prompt_embeds"].float()
    predicted = model(noisy.to(device), times.to(device), text.to(device), return_dict=False)[0]
    return torch.square(predicted - noise.to(device)).flatten(1).mean(1)


def main(cache: Path, run: Path, epochs: int, save_every: int, resume: int) -> None:
    device = torch.device("cpu")
    if torch.cuda.is_available():
        device = torch.device("cuda", int(os.environ["LOCAL_RANK"]))
        torch.cuda.set_device(device)
    dist.init_process_group("cpu:gloo,cuda:nccl" if device.type == "cuda" else "gloo")
    torch.manual_seed(0)
    model = torch.nn.parallel.DistributedDataParallel(tiny_transformer(cache).to(device))
    optimizer = torch.optim.AdamW(model.parameters(), lr=3e-3)
    loader = TrainingLoader(
        cache, batch_size=1, grad_accum_steps=GRAD_ACCUM_STEPS, caption_dropout=0.1, num_workers=1
    )

    def checkpoint() -> dict[str, Any]:
        weights, moments = get_state_dict(model, optimizer)
        return {"model": weights, "optimizer": moments, "loader": loader}

    if resume:
        state = checkpoint()
        dcp.load(state, checkpoint_id=run / f"step-{resume}")  # this restores the loader
        set_state_dict(
            model, optimizer, model_state_dict=state["model"], optim_state_dict=state["optimizer"]
        )

    step, totals = resume, torch.zeros(2, device=device)
    for epoch in range(loader.epoch, epochs + 1):
        for count, batch in enumerate(loader.one_epoch(), 1):  # after a resume, the rest of it
            weights = batch["loss_weights"].to(device)  # 0 for the repeats that pad a batch
            losses = denoising_losses(model, batch, device) * weights
            (losses.mean() / GRAD_ACCUM_STEPS).backward()
            totals += torch.stack([losses.detach().sum(), weights.sum()])
            if count % GRAD_ACCUM_STEPS:
                continue
            step += 1
            optimizer.step()
            optimizer.zero_grad()
            dist.all_reduce(totals)
            if dist.get_rank() == 0:
                print(f"step {step} epoch {epoch} loss {totals[0] / totals[1]:.4f}", flush=True)
            totals.zero_()
            if step % save_every == 0:
                dcp.save(checkpoint(), checkpoint_id=run / f"step-{step}")

    if dist.get_rank() == 0:
        model.module.save_pretrained(run / "transformer")
    loader.close()
    dist.destroy_process_group()


if __name__ == "__main__":
    parser = argparse.ArgumentParser(description="Train a tiny transformer. Launch with torchrun.")
    parser.add_argument("cache", type=Path, help="the --output_dir of prepare_dataset.py")
    parser.add_argument("run", type=Path, help="for checkpoints and the final weights")
    parser.add_argument("--epochs", type=int, default=20)
    parser.add_argument("--save_every", type=int, default=20, metavar="STEPS")
    parser.add_argument("--resume", type=int, default=0, metavar="STEP", help="a saved step")
    main(**vars(parser.parse_args()))
