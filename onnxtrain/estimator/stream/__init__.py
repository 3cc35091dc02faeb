"""What `fit_batches` adds to a fit: a first look at the loader, and the reading of its batches."""
