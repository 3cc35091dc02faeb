"""One module for each library, with a class `Trainer(workload, X, y, threads)`.

Its `train(epochs)` goes on from where the last call ended and returns the last epoch's mean loss.
Its `predict(X)` gives an MLP's labels. Importing the module does every import that training needs.
"""
