"""torchvision's transforms in the data set, and MixUp in the collate function, both run by the workers."""

import torch
from PIL import Image
from torch import nn
from torch.utils.data import default_collate
from torchvision.transforms import v2

from loader_workers import DataLoader  # was: from torch.utils.data import DataLoader

COLOURS = ["red", "green", "blue", "yellow"]
augment = v2.Compose(
    [
        v2.RandomResizedCrop(16),
        v2.RandomHorizontalFlip(),
        v2.ColorJitter(brightness=0.3),
        v2.ToImage(),
        v2.ToDtype(torch.float32, scale=True),
    ]
)
mixup = v2.MixUp(alpha=0.4, num_classes=len(COLOURS))


class Squares(torch.utils.data.Dataset):
    def __len__(self):
        return 256

    def __getitem__(self, index):
        label = index % len(COLOURS)
        image = Image.new("RGB", (32, 32), "gray")
        image.paste(COLOURS[label], (4, 4, 28, 28))
        return augment(image), label


def collate(examples):
    return mixup(*default_collate(examples))


if __name__ == "__main__":
    torch.manual_seed(0)
    loader = DataLoader(Squares(), batch_size=16, shuffle=True, num_workers=2, collate_fn=collate)
    model = nn.Sequential(
        nn.Conv2d(3, 8, 3), nn.ReLU(), nn.AdaptiveAvgPool2d(1), nn.Flatten(), nn.Linear(8, len(COLOURS))
    )
    optimizer = torch.optim.Adam(model.parameters(), lr=0.03)
    for epoch in range(3):
        right = 0
        for images, labels in loader:
            scores = model(images)
            optimizer.zero_grad()
            nn.functional.cross_entropy(scores, labels).backward()
            optimizer.step()
            right += (scores.argmax(1) == labels.argmax(1)).sum().item()
        print(f"epoch {epoch}: accuracy {right / len(loader.dataset):.2f}")
