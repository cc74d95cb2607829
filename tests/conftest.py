import torch

# Tests use tiny models, for which more threads only cost time.
torch.set_num_threads(1)
