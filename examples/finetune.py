"""Fine-tune timm/resnet18.a1_in1k from Hugging Face on a folder of images, with one subfolder for each class.

To train on several processes: mpiexec -n 2 python finetune.py FOLDER
"""

import argparse
import sys
from pathlib import Path

import numpy as np
from huggingface_hub import hf_hub_download
from matplotlib.figure import Figure
from PIL import Image, ImageOps
from tqdm import tqdm

import anfold as torch
from anfold import distributed, nn
from anfold.nn import functional as F
from anfold.utils.data import DataLoader, Dataset, DistributedSampler, random_split

MEAN, DEVIATION = (0.485, 0.456, 0.406), (0.229, 0.224, 0.225)  # of ImageNet's red, green and blue


class Block(nn.Module):
    def __init__(self, inputs, outputs, stride):
        super().__init__()
        self.conv1, self.bn1 = nn.Conv2d(inputs, outputs, 3, stride, 1, bias=False), nn.BatchNorm2d(outputs)
        self.conv2, self.bn2 = nn.Conv2d(outputs, outputs, 3, 1, 1, bias=False), nn.BatchNorm2d(outputs)
        skip = [nn.Conv2d(inputs, outputs, 1, stride, bias=False), nn.BatchNorm2d(outputs)] if stride > 1 else []
        self.downsample = nn.Sequential(*skip)

    def forward(self, x):
        return F.relu(self.bn2(self.conv2(F.relu(self.bn1(self.conv1(x))))) + self.downsample(x))


class ResNet18(nn.Module):
    def __init__(self):
        super().__init__()
        self.conv1, self.bn1 = nn.Conv2d(3, 64, 7, 2, 3, bias=False), nn.BatchNorm2d(64)
        self.layer1, self.layer2, self.layer3, self.layer4 = (
            nn.Sequential(Block(inputs, outputs, outputs // inputs), Block(outputs, outputs, 1))
            for inputs, outputs in [(64, 64), (64, 128), (128, 256), (256, 512)]
        )
        self.fc = nn.Linear(512, 1000)

    def forward(self, pixels):
        """From bytes of the shape [batch, height, width, 3] to logits."""
        x = (pixels / 255 - torch.tensor(MEAN, device=pixels.device)) / torch.tensor(DEVIATION, device=pixels.device)
        x = F.max_pool2d(F.relu(self.bn1(self.conv1(x.permute(0, 3, 1, 2)))), 3, 2, 1)
        return self.fc(self.layer4(self.layer3(self.layer2(self.layer1(x)))).mean((2, 3)))


def read_image(path, size):
    """The middle square of an image as RGB bytes, upright and with white behind what is transparent."""
    with Image.open(path) as image:
        image = ImageOps.exif_transpose(image)
    if image.mode.startswith("I;16"):  # `convert` would clip these at 255
        image = Image.fromarray((np.asarray(image) >> 8).astype(np.uint8))
    image = ImageOps.fit(image.convert("RGBA"), (size, size))
    return np.array(Image.alpha_composite(Image.new("RGBA", image.size, "white"), image).convert("RGB"))


class ImageFolder(Dataset):
    def __init__(self, root, size):
        found = [path.relative_to(root) for path in sorted(root.glob("*/**/*")) if path.is_file()]
        self.size, self.files = size, []
        for path in found:
            if not any(part.startswith((".", "__MACOSX")) for part in path.parts):
                try:
                    read_image(root / path, size)
                    self.files.append((root / path, path.parts[0]))
                except OSError as cause:
                    print(f"skipping {root / path}: {cause}", file=sys.stderr)
        self.classes = sorted({name for _, name in self.files})

    def __len__(self):
        return len(self.files)

    def __getitem__(self, index):
        path, name = self.files[index]
        return read_image(path, self.size), self.classes.index(name)


def train(model, images, args):
    parallel, share = nn.parallel.DistributedDataParallel(model), DistributedSampler(images, seed=args.seed)
    loader = DataLoader(images, min(args.batch, len(share)), sampler=share, drop_last=True, num_workers=args.workers)
    body = [parameter for name, parameter in model.named_parameters() if not name.startswith("fc.")]
    optimizer = torch.optim.AdamW([{"params": body}, {"params": model.fc.parameters(), "lr": 10 * args.lr}], args.lr)
    scheduler = torch.optim.lr_scheduler.CosineAnnealingLR(optimizer, args.epochs * len(loader))

    @torch.jit
    def step(pixels, labels):
        mirrored = torch.rand(len(pixels), 1, 1, 1, device=pixels.device) < 0.5
        optimizer.zero_grad()
        loss = F.cross_entropy(parallel(torch.where(mirrored, pixels.flip(2), pixels)), labels)
        loss.backward()
        optimizer.step()
        return loss.detach()

    for epoch in range(args.epochs):
        share.set_epoch(epoch)
        progress = tqdm(loader, f"epoch {epoch + 1} of {args.epochs}", disable=distributed.get_rank() > 0)
        for pixels, labels in progress:
            progress.set_postfix_str(f"loss {step(pixels.to(args.device), labels.to(args.device)):.3f}", refresh=False)
            scheduler.step()


@torch.no_grad()
def report(model, images, classes, args):
    results = []
    for pixels, labels in DataLoader(images, args.batch, num_workers=args.workers):
        results += zip(model(pixels.to(args.device)).argmax(1).tolist(), labels.tolist())
    print(f"held-out accuracy: {sum(guess == label for guess, label in results) / len(results):.1%}")
    figure = Figure(figsize=(10, 5.5), layout="constrained")
    for number, (guess, label) in enumerate(results[:8]):
        axes = figure.add_subplot(2, 4, number + 1, xticks=[], yticks=[])
        axes.imshow(images[number][0])
        axes.set_title(classes[guess], color="black" if guess == label else "red", parse_math=False)
    figure.savefig(args.plot)
    torch.save({"model": model.state_dict(), "classes": classes}, args.save)
    print(f"wrote {args.plot} and {args.save}")


def main(argv=None):
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("folder", type=Path, help="a fifth of its images is held out")
    parser.add_argument("--weights", help="a safetensors file to start from, instead of the download")
    for name, default in dict(epochs=3, batch=16, size=224, lr=3e-4, workers=1, seed=0).items():
        parser.add_argument(f"--{name}", type=type(default), default=default, help=f"default: {default}")
    parser.add_argument("--plot", default="finetune.png")
    parser.add_argument("--save", default="finetuned.safetensors")
    parser.add_argument("--device", default="cpu")
    args = parser.parse_args(argv)
    images = ImageFolder(args.folder, args.size)
    if len(images.classes) < 2 or len(images) < 5:
        parser.error(f"{args.folder} needs 5 or more images, in one subfolder for each of 2 or more classes")

    distributed.init_process_group()
    torch.manual_seed(args.seed)
    training, held_out = random_split(images, [0.8, 0.2], torch.Generator().manual_seed(args.seed))
    model = ResNet18()
    model.load_state_dict(torch.load(args.weights or hf_hub_download("timm/resnet18.a1_in1k", "model.safetensors")))
    model.fc = nn.Linear(512, len(images.classes))
    train(model.to(args.device), training, args)
    if distributed.get_rank() == 0:
        print(f"{len(images)} images in {len(images.classes)} classes")
        report(model.eval(), held_out, images.classes, args)
    distributed.destroy_process_group()


if __name__ == "__main__":
    main()
