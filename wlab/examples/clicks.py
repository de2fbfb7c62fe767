"""A sparse embedding on generated clicks. Of 2,000 features only 100 matter, and an l1 penalty finds them:

wlab serve clicks.py --paused
wlab optimizer set ftrl lr=0.5 l1=0.1 --match embedding
wlab resume
"""

import torch
from torch import Tensor, nn
from torch.utils.data import TensorDataset

import wlab.optim

FEATURES, TELLING = 2000, 100


class Clicks(nn.Module):
    def __init__(self) -> None:
        super().__init__()
        self.embedding = nn.Embedding(FEATURES, 8, sparse=True)
        self.hidden, self.out = nn.Linear(8, 16), nn.Linear(16, 2)
        nn.init.zeros_(self.embedding.weight)  # FTRL's l1 keeps a weight at 0, but does not pull it there

    def forward(self, features: Tensor) -> Tensor:
        scores: Tensor = self.out(self.hidden(self.embedding(features).sum(1)).relu())
        return scores


chance = torch.Generator().manual_seed(0)
features = torch.cat([torch.randint(n, (22_000, 5), generator=chance) for n in (TELLING, FEATURES)], 1)
appeal = torch.randn(FEATURES, generator=chance) * (torch.arange(FEATURES) < TELLING)
clicked = torch.bernoulli((2 * appeal[features].sum(1)).sigmoid(), generator=chance).long()

model = Clicks()
train_data = TensorDataset(features[:20_000], clicked[:20_000])
eval_data = TensorDataset(features[20_000:], clicked[20_000:])
# torch's Adam does not accept sparse gradients. This one updates only the rows that a batch looks up.
optimizer = wlab.optim.Adam(model.parameters(), 3e-3, bias_correction=True)
metrics = {"zero-rows": lambda output, target: (model.embedding.weight == 0).all(1).sum()}
