import torch
from torch import nn

x = (torch.arange(160.0).reshape(40, 4) * 0.37).sin()
train_data, eval_data = (x[:32], x[:32, :3].argmax(1)), (x[32:], x[32:, :3].argmax(1))
model = nn.Sequential(nn.Linear(4, 5), nn.BatchNorm1d(5), nn.ReLU(), nn.Linear(5, 3))
optimizer = torch.optim.Adam(model.parameters(), 0.01)
scheduler = torch.optim.lr_scheduler.StepLR(optimizer, 4, 0.5)
batch_size = 8
