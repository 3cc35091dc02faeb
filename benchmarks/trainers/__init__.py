"""One module for each library, with a class `Trainer(workload, X, y, threads, device)`.

Its `train(epochs)` goes on from where the last call ended and returns the last epoch's mean loss.
Its `predict(X)` gives an MLP's labels, and `search(grid, epochs)` each candidate's score.
The module's `start(device)` says what it runs on, or raises RuntimeError. Importing the module does
every import that training needs.
"""
