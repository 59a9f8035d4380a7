"""The model of docs/tutorial.md. usage: python model.py OUTPUT.pt2"""

import sys

import torch
from torch import nn


class Denoiser(nn.Module):
    def __init__(self):
        super().__init__()
        self.stem = nn.Conv2d(3, 32, 3, padding=1)
        self.widen = nn.Conv2d(32, 64, 3, padding=1)
        self.narrow = nn.Conv2d(64, 32, 3, padding=1)
        self.refine = nn.Conv2d(32, 32, 3, padding=1)
        self.head = nn.Conv2d(32, 3, 1)

    def forward(self, image):
        features = self.stem(image).relu()
        wide = self.widen(features).relu()
        narrow = self.narrow(wide).relu()
        refined = self.refine(narrow)
        return self.head(refined)


if __name__ == "__main__":
    program = torch.export.export(Denoiser().eval(), (torch.zeros(1, 3, 256, 256),))
    torch.export.save(program, sys.argv[1])
