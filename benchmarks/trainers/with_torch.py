import itertools

import torch
import torch._dynamo  # The first optimizer would import it, which takes seconds.
from torch import nn

from benchmarks.workloads import MINILM, minilm_folder


class MiniLM(nn.Module):
    def __init__(self):
        from transformers import BertModel

        super().__init__()
        self.body = BertModel.from_pretrained(minilm_folder(MINILM), add_pooling_layer=False)
        self.head = nn.Linear(384, 4)

    def forward(self, ids):
        return self.head(self.body(ids, torch.ones_like(ids)).last_hidden_state.mean(1))


def mlp(widths):
    layers = [nn.Linear(*pair) for pair in itertools.pairwise(widths)]
    for layer in layers:
        nn.init.xavier_uniform_(layer.weight)
    return nn.Sequential(*[part for layer in layers for part in (layer, nn.ReLU())][:-1])


def cnn():
    """The twin of examples/fashion_cnn.py."""
    convolutions = nn.Conv2d(1, 16, 5, 2, 2), nn.ReLU(), nn.Conv2d(16, 32, 3, 2, 1), nn.ReLU()
    model = nn.Sequential(*convolutions, nn.Flatten(), *mlp((32 * 7 * 7, 128, 10)))
    for kernel in (weight for weight in model.parameters() if weight.ndim > 1):
        nn.init.kaiming_normal_(kernel)
    return model


class Trainer:
    def __init__(self, workload, X, y, threads):
        torch.set_num_threads(threads)
        torch.manual_seed(0)
        self.workload, self.X, self.y = workload, torch.from_numpy(X), torch.from_numpy(y)
        self.model = (
            mlp(workload.model)
            if workload.is_mlp
            else {"cnn": cnn, "minilm": MiniLM}[workload.model]()
        )
        self.model.eval()  # No dropout, as in the ONNX file.
        kind = torch.optim.SGD if workload.optimizer == "sgd" else torch.optim.Adam
        self.optimizer = kind(self.model.parameters(), workload.step_size, fused=True)

    def loss(self, scores, y):
        if self.workload.regresses:
            return nn.functional.mse_loss(scores[:, 0], y) / 2
        return nn.functional.cross_entropy(scores, y)

    def train(self, epochs):
        for _ in range(epochs):
            total = 0.0
            for rows in torch.randperm(len(self.X)).split(self.workload.batch_size):
                loss = self.loss(self.model(self.X[rows]), self.y[rows])
                self.optimizer.zero_grad()
                loss.backward()
                self.optimizer.step()
                total += loss.item() * len(rows)
        return total / len(self.X)

    def predict(self, X):
        with torch.no_grad():
            return self.model(torch.from_numpy(X)).argmax(1).numpy()
