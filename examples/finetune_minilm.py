"""Fine-tunes MiniLM with PyTorch's AdamW, its forward and backward passes in pir, and loads the result back.

The task: say whether a made-up message reports that something has happened, denies it, or only wishes for it. The topic
says nothing of that, and the messages for the test have topics that the training never saw. Guessing gets a third right.
It needs torch and transformers, and downloads the model (90 MB) from Hugging Face.

    python examples/finetune_minilm.py [--steps N] [--memory-limit SIZE] [--save FOLDER]
"""

import argparse
import random

import torch
from tqdm import trange
from transformers import AutoModel, AutoTokenizer

import pir

MODEL = "sentence-transformers/all-MiniLM-L6-v2"
FORMS = (
    ("The {} has been {}.", "Good news: our {} was {} today.", "They confirm that the {} is {}."),
    ("The {} has not been {}.", "Sadly our {} was never {}.", "Nobody has {1} the {0} yet."),
    ("Please get the {} {}.", "I would like our {} to be {} soon.", "Could the {} be {} today?"),
)
DEEDS = ("repaired", "delivered", "replaced", "inspected", "paid for", "collected")
SEEN = ("boiler", "parcel", "laptop", "bicycle", "sofa", "printer", "window", "tractor")
UNSEEN = ("piano", "ferry", "telescope", "greenhouse")


def batch(tokenizer, things: tuple[str, ...], count: int) -> tuple[dict[str, torch.Tensor], torch.Tensor]:
    labels = [random.randrange(len(FORMS)) for _ in range(count)]
    texts = [random.choice(FORMS[label]).format(random.choice(things), random.choice(DEEDS)) for label in labels]
    return dict(tokenizer(texts, padding=True, return_tensors="pt")), torch.tensor(labels)


def pooled(states: torch.Tensor, inputs: dict[str, torch.Tensor]) -> torch.Tensor:
    mask = inputs["attention_mask"][..., None]
    return (states * mask).sum(1) / mask.sum(1)


def main(steps: int, memory_limit: str | None, folder: str | None) -> None:
    random.seed(0)
    torch.manual_seed(0)
    tokenizer, model = AutoTokenizer.from_pretrained(MODEL), AutoModel.from_pretrained(MODEL)
    head = torch.nn.Linear(model.config.hidden_size, len(FORMS))

    # Exported in training mode, the program has dropout. Any batch size and length will do for it.
    example, _ = batch(tokenizer, SEEN, 4)
    sizes = {name: {0: torch.export.Dim.DYNAMIC, 1: torch.export.Dim.DYNAMIC} for name in example}
    exported = torch.export.export(model.train(), (), example, dynamic_shapes=sizes)
    encoder = pir.to_torch(pir.from_torch(exported), memory_limit=memory_limit)

    groups = [{"params": encoder.parameters(), "lr": 1e-4}, {"params": head.parameters(), "lr": 1e-2}]
    optimiser = torch.optim.AdamW(groups)
    with trange(steps, unit="step") as progress:
        for _ in progress:
            inputs, labels = batch(tokenizer, SEEN, 32)
            states, _ = encoder(**inputs)
            loss = torch.nn.functional.cross_entropy(head(pooled(states, inputs)), labels)
            loss.backward()
            optimiser.step()
            optimiser.zero_grad()
            progress.set_postfix(loss=f"{loss.item():.3f}", refresh=False)

    inputs, labels = batch(tokenizer, UNSEEN, 300)

    @torch.no_grad()
    def accuracy() -> float:
        states = model.eval()(**inputs).last_hidden_state
        return (head(pooled(states, inputs)).argmax(1) == labels).float().mean().item()

    print(f"the original model, under the trained head: {accuracy():.1%}")
    model.load_state_dict(encoder.state_dict())
    print(f"with the trained weights loaded back: {accuracy():.1%}")
    if folder:
        model.save_pretrained(folder)


if __name__ == "__main__":
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("--steps", type=int, default=30, help="default: 30")
    parser.add_argument("--memory-limit", metavar="SIZE", help="such as 128MiB; the gradients take 87 MiB of it")
    parser.add_argument("--save", metavar="FOLDER", help="where to keep the trained model (default: nowhere)")
    arguments = parser.parse_args()
    main(arguments.steps, arguments.memory_limit, arguments.save)
