import itertools

import numpy as np
import torch
import torch._dynamo  # The first optimizer would import it, which takes seconds.
from torch import nn

from benchmarks.workloads import MINILM, Workload, minilm_folder


def start(device: str) -> str:
    if device == "cpu":
        return torch.__version__
    if not torch.cuda.is_available():
        reason = "finds no GPU" if torch.version.cuda else "was built without CUDA"
        raise RuntimeError(f"torch {torch.__version__} {reason}.")
    # onnxtrain turns TF32 off. By default, PyTorch does so only for matrix products.
    torch.backends.cudnn.allow_tf32 = False
    torch.ones(1, device=device).add(1).item()
    return f"{torch.__version__} on {torch.cuda.get_device_name()}"


class MiniLM(nn.Module):
    def __init__(self) -> None:
        from transformers import BertModel

        super().__init__()
        self.body = BertModel.from_pretrained(minilm_folder(MINILM), add_pooling_layer=False)
        self.head = nn.Linear(384, 4)

    def forward(self, ids: torch.Tensor) -> torch.Tensor:
        return self.head(self.body(ids, torch.ones_like(ids)).last_hidden_state.mean(1))


def mlp(widths: tuple[int, ...]) -> nn.Sequential:
    layers = [nn.Linear(*pair) for pair in itertools.pairwise(widths)]
    for layer in layers:
        nn.init.xavier_uniform_(layer.weight)
    return nn.Sequential(*[part for layer in layers for part in (layer, nn.ReLU())][:-1])


def cnn() -> nn.Sequential:
    """The twin of examples/fashion_cnn.py."""
    convolutions = nn.Conv2d(1, 16, 5, 2, 2), nn.ReLU(), nn.Conv2d(16, 32, 3, 2, 1), nn.ReLU()
    model = nn.Sequential(*convolutions, nn.Flatten(), *mlp((32 * 7 * 7, 128, 10)))
    for kernel in (weight for weight in model.parameters() if weight.ndim > 1):
        nn.init.kaiming_normal_(kernel)
    return model


class Trainer:
    def __init__(
        self, workload: Workload, X: np.ndarray, y: np.ndarray, threads: int | None, device: str
    ) -> None:
        if threads:
            torch.set_num_threads(threads)
        torch.manual_seed(0)
        self.workload, self.device = workload, device
        self.X, self.y = (torch.from_numpy(array).to(device) for array in (X, y))
        self.model = (
            mlp(workload.model)
            if workload.is_mlp
            else {"cnn": cnn, "minilm": MiniLM}[workload.model]()
        )
        self.model.to(device).eval()  # No dropout, as in the ONNX file.
        kind = torch.optim.SGD if workload.optimizer == "sgd" else torch.optim.Adam
        self.optimizer = kind(self.model.parameters(), workload.step_size, fused=True)

    def loss(self, scores: torch.Tensor, y: torch.Tensor) -> torch.Tensor:
        if self.workload.regresses:
            return nn.functional.mse_loss(scores[:, 0], y) / 2
        return nn.functional.cross_entropy(scores, y)

    def train(self, epochs: int) -> float:
        for _ in range(epochs):
            total, order = 0.0, torch.randperm(len(self.X), device=self.device)
            for rows in order.split(self.workload.batch_size):
                loss = self.loss(self.model(self.X[rows]), self.y[rows])
                self.optimizer.zero_grad()
                loss.backward()
                self.optimizer.step()
                # To read a GPU's loss at each step would hold it up.
                total += (loss.item() if self.device == "cpu" else loss.detach()) * len(rows)
        return float(total) / len(self.X)

    def predict(self, X: np.ndarray) -> np.ndarray:
        with torch.no_grad():
            return self.model(torch.from_numpy(X).to(self.device)).argmax(1).cpu().numpy()
