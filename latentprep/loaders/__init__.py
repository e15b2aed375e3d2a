"""What trainers import: the datasets, their sampler and the training loader."""
