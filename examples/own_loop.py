"""Teaches a small convolutional network to tell drawn shapes apart, in a loop that can be stopped anywhere.

python examples/own_loop.py runs/shapes          # stop it with Ctrl-C or kill, and run it again
onward audit -- python examples/own_loop.py      # prove that it resumes bit for bit
"""

import argparse
import random

import torch
from torch import nn
from torch.optim.swa_utils import AveragedModel, get_ema_multi_avg_fn
from torch.utils.data import Dataset

import onward

SIDE = 16
SHAPES = ("disc", "square", "cross")


def draw(shape: str, radius: float) -> torch.Tensor:
    distances = (torch.arange(SIDE) - (SIDE - 1) / 2).abs()
    rows, columns = torch.meshgrid(distances, distances, indexing="ij")
    if shape == "disc":
        return torch.hypot(rows, columns) < radius
    square = torch.maximum(rows, columns) < radius
    return square if shape == "square" else square & (torch.minimum(rows, columns) < 1)


class Shapes(Dataset):
    def __init__(self, count: int) -> None:
        self.labels = torch.arange(count) % len(SHAPES)
        radii = torch.linspace(3.6, 6, count).tolist()
        pictures = [draw(SHAPES[label], radius) for label, radius in zip(self.labels, radii, strict=True)]
        self.images = torch.stack(pictures).float().unsqueeze(1)

    def __len__(self) -> int:
        return len(self.labels)

    def __getitem__(self, index: int) -> tuple[torch.Tensor, torch.Tensor]:
        # Augment with the global generators: onward seeds them for each example, in whichever worker loads it.
        image = self.images[index].roll((random.randint(-2, 2), random.randint(-2, 2)), dims=(1, 2))
        return image + 0.3 * torch.randn_like(image), self.labels[index]


def make_model() -> nn.Module:
    def block(inputs: int, outputs: int) -> nn.Module:
        return nn.Sequential(nn.Conv2d(inputs, outputs, 3), nn.BatchNorm2d(outputs), nn.ReLU(), nn.MaxPool2d(2))

    return nn.Sequential(block(1, 8), block(8, 16), nn.Flatten(), nn.Dropout(0.2), nn.Linear(64, len(SHAPES)))


@torch.no_grad()
def evaluate(model: nn.Module, dataset: Shapes) -> dict[str, torch.Tensor]:
    images, labels = torch.utils.data.default_collate([dataset[index] for index in range(len(dataset))])
    logits = model.eval()(images)
    return {
        "eval_loss": nn.functional.cross_entropy(logits, labels),
        "eval_accuracy": (logits.argmax(1) == labels).float().mean(),
    }


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("output_dir", nargs="?", default="runs/shapes")
    parser.add_argument("--steps", type=int, default=400)
    parser.add_argument("--rate", type=float, default=1e-2)
    arguments = parser.parse_args()
    train, held_out = Shapes(600), Shapes(200)

    config = {"rate": arguments.rate, "steps": arguments.steps}
    with onward.Run(arguments.output_dir, seed=0, config=config, save_steps=100) as run:
        model = make_model()  # within the block, which has seeded the generators
        average = AveragedModel(model, multi_avg_fn=get_ema_multi_avg_fn(0.9), use_buffers=True)
        optimizer = torch.optim.AdamW(model.parameters())
        scheduler = torch.optim.lr_scheduler.OneCycleLR(optimizer, arguments.rate, total_steps=arguments.steps)
        run.track(model=model, average=average, optimizer=optimizer, scheduler=scheduler)

        for micro in run.batches(train, batch_size=32, micro_batch_size=16, steps=arguments.steps, num_workers=2):
            images, labels = micro.batch
            loss = nn.functional.cross_entropy(model(images), labels)
            (loss * micro.weight).backward()
            run.log(loss=loss)
            if micro.last:
                run.reduce_gradients()
                optimizer.step()
                scheduler.step()
                optimizer.zero_grad()
                average.update_parameters(model)
                if micro.step % 50 == 0:
                    with run.observing():
                        figures = evaluate(average, held_out)
                    run.log(**figures)
                    print(f"step {micro.step}: accuracy {figures['eval_accuracy']:.3f}")

    # A stop never gets here.
    print(f"Done. See it with: onward report {arguments.output_dir}")


if __name__ == "__main__":
    main()
