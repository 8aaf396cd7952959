"""Measures ComfyUI's "Learn from my generations": what recording costs, and what its rule gains on real weights.

Prints the tables of docs/performance.md and docs/accuracy.md. It uses the nodes' rule and recorder, but not ComfyUI.
"""

from __future__ import annotations

import argparse
import shutil
import statistics
import sys
import tempfile
import time
from collections.abc import Callable
from contextlib import AbstractContextManager, nullcontext
from importlib import import_module
from pathlib import Path
from typing import Any

import torch
from accuracy import print_header, print_row
from calibration import converted, score
from safetensors.torch import load_file
from subjects import STEPS, Diffusion, Encoder
from transformers import AutoTokenizer

import loadquant
from loadquant.integration import RunSampler

sys.path.append(str(Path(__file__).parents[1] / "bindings"))
rule: Any = import_module("comfyui.progress")

FORMAT = "nvfp4"
# The widths and rows of the linear layers in a stream of a Flux double block and in a single block. Flux has 38 each.
FLUX_LAYERS = [(3072, 9216), (3072, 3072), (3072, 12288), (12288, 3072), (3072, 21504), (15360, 3072)]
FLUX_REPEATS, TOKENS, ROUNDS = 38, 1024, 3
PADDED_LENGTH = 256  # As ComfyUI pads Flux's prompts.
RECORDED_PROMPTS = """
a lighthouse on a cliff in thick fog, long exposure, muted colours
portrait of an old fisherman with a white beard, window light, 85mm
a red fox asleep in fresh snow under a pine tree
isometric illustration of a tiny bakery with a striped awning
neon street in the rain at night, reflections, a cyclist passing
watercolour of lemons in a blue bowl on a linen tablecloth
an astronaut repairing a greenhouse on Mars, wide shot
macro photo of a dragonfly covered in dew at sunrise
a medieval market square full of merchants, oil painting
minimalist poster that says OPEN LATE in yellow letters
two children flying a kite on a windy beach, film grain
a steam train crossing a stone viaduct in autumn
anime girl with short green hair reading on a rooftop
brutalist library interior with shafts of sunlight and dust
a bowl of ramen with a soft egg, overhead food photography
pixel art castle on a floating island with waterfalls
a ballerina in mid leap on an empty stage, black and white
cutaway diagram of a submarine, vintage technical drawing
a herd of elephants at a water hole under storm clouds
studio product shot of a leather watch on dark marble
a cosy cabin bedroom with a sleeping cat and fairy lights
dragon made of stained glass, glowing, cathedral background
aerial view of rice terraces in morning mist
claymation frog wearing a raincoat and holding a leaf
""".strip().splitlines()
SCORED_PROMPTS = """
a jazz trumpeter in a smoky basement club, dramatic rim light
pencil sketch of a windmill beside a frozen canal
a rusty robot watering sunflowers in an abandoned city
close-up of a woman with freckles laughing, golden hour
a sailing ship caught in a huge wave, woodblock print
flat vector logo of an owl holding a key
""".strip().splitlines()


def no_limit(_: torch.device) -> int:
    return 1 << 60


def save(sampler: RunSampler, profile: Path) -> None:
    run = sampler.finish()
    assert run is not None and run.add_to(profile), sampler.failure


class TimedLinear(torch.nn.Linear):
    """Its inputs are in BF16, but it computes in F32, because BF16 is slow on most CPUs and would hide the cost."""

    seconds = 0.0

    def forward(self, input: torch.Tensor) -> torch.Tensor:
        start = time.process_time()
        output = super().forward(input.float())
        TimedLinear.seconds += time.process_time() - start
        return output


def cost(profile: Path) -> None:
    model = torch.nn.ModuleList(TimedLinear(*shape) for shape in FLUX_LAYERS)
    inputs = [torch.randn(1, TOKENS, width).bfloat16() for width, _ in FLUX_LAYERS]

    def step(recording: AbstractContextManager[object]) -> float:
        """Returns the time of a step, divided by the part of that time that the layers themselves took."""
        TimedLinear.seconds, start = 0.0, time.process_time()
        with recording:
            for layer, tokens in zip(model, inputs):
                layer(tokens)
        return (time.process_time() - start) / TimedLinear.seconds

    def row(label: str, recording: Callable[[], AbstractContextManager[object]], rounds: int = ROUNDS) -> None:
        print_row(label, f"{statistics.median(step(recording()) for _ in range(rounds)):.3f}")

    sampler = RunSampler(model, rule.TOKENS_PER_RUN, no_limit)
    print_header("Step", "Time")
    row("Not recorded", nullcontext)
    row("Recorded by learning", lambda: sampler.watching(rule.TOKENS_PER_RUN // rule.STEPS_PER_RUN), rule.STEPS_PER_RUN)
    row("Recorded in full, by `record` or the node", lambda: loadquant.record(model))

    run = sampler.finish()
    assert run is not None and run.add_to(profile)
    start = time.process_time()
    run.add_to(profile)
    seconds = time.process_time() - start
    held = sum(sums.offered * sums.width * inputs[0].itemsize for _, sums in run.layers)
    print(f"\nSaving a run takes {seconds / TimedLinear.seconds:.2f} times as long as a step. For all of Flux:")
    print(f"{FLUX_REPEATS * seconds:.0f} CPU seconds to save, {FLUX_REPEATS * held / 1e6:.0f} MB for a run's sample,")
    print(f"and {FLUX_REPEATS * profile.stat().st_size / 1e6:.0f} MB for the profile.")


def images(profile: Path) -> None:
    subject = Diffusion()
    profiles: dict[str, Path | None] = {"Nothing": None}
    with converted(subject, FORMAT, None):
        for number in range(rule.RUNS):
            sampler = RunSampler(subject.model, rule.TOKENS_PER_RUN, no_limit, number * rule.TOKENS_PER_RUN)
            recorded = rule.steps_to_record(STEPS, number)
            image = torch.randn(1, 3, 32, 32, generator=torch.Generator().manual_seed(100 + number))
            for index, step in enumerate(subject.scheduler.timesteps):
                with sampler.watching(rule.TOKENS_PER_RUN // len(recorded)) if index in recorded else nullcontext():
                    image = subject.scheduler.step(subject.model(image, step).sample, step, image).prev_sample
            save(sampler, profile)
            if (runs := number + 1) in (1, rule.RUNS // 2, rule.RUNS):
                profiles[f"Learning, {runs} of {rule.RUNS} runs"] = Path(shutil.copy(profile, f"{profile}.{runs}"))
    whole = profiles["Every token of 2 runs in F32"] = subject.record(profile.with_name("whole"))
    print_header("Recorded", f"PSNR in `{FORMAT}`")
    for label, used in profiles.items():
        print_row(label, f"{score(subject, FORMAT, used):.1f} dB")
    learned = load_file(profile)
    ratios = [float(amax / learned[name]) for name, amax in load_file(whole).items() if name.startswith("amax/")]
    print(f"\nThe inputs of those 2 runs reach at most {max(ratios):.2f} times a layer's learned amax.")


class PromptEncoder(Encoder):
    """Scored on the words of short prompts, which are padded and encoded without a mask, as for Flux."""

    def tokenize(self, prompt: str) -> torch.Tensor:
        tokenizer: Any = AutoTokenizer.from_pretrained(self.folder)
        return torch.tensor([tokenizer(prompt, padding="max_length", max_length=PADDED_LENGTH).input_ids])

    def outputs(self) -> torch.Tensor:
        return torch.cat([self.model(ids).last_hidden_state[ids > 0] for ids in map(self.tokenize, SCORED_PROMPTS)])


def prompts(profile: Path) -> None:
    subject, progress = PromptEncoder(), rule.Progress(is_text_encoder=True)
    profiles: dict[str, Path | None] = {"Nothing": None}
    with converted(subject, FORMAT, None):
        for prompt in RECORDED_PROMPTS:
            sampler, ids = RunSampler(subject.model, rule.TOKENS_PER_PROMPT, no_limit), subject.tokenize(prompt)
            with sampler.watching(rule.TOKENS_PER_PROMPT):
                subject.model(ids)
            save(sampler, profile)
            progress = progress.plus(prompt, int((ids > 0).sum()))
            if (runs := len(progress.prompts)) in (4, rule.MIN_PROMPTS) or progress.is_finished:
                label = f"Learning, {runs} prompts with {progress.tokens} tokens"
                profiles[label] = Path(shutil.copy(profile, f"{profile}.{runs}"))
    profiles["1,024 tokens of other text in F32"] = subject.record(profile.with_name("whole"))
    print_header("Recorded", f"Squared error in `{FORMAT}`")
    for label, used in profiles.items():
        print_row(label, f"{score(subject, FORMAT, used):.3g}")


def main() -> None:
    tables = {table.__name__: table for table in (cost, images, prompts)}
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--tables", nargs="+", choices=list(tables), default=list(tables))
    for name in parser.parse_args().tables:
        with torch.no_grad(), tempfile.TemporaryDirectory() as folder:
            print(f"\n{name}")
            tables[name](Path(folder, "profile.safetensors"))


if __name__ == "__main__":
    main()
