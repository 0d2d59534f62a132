"""One module for each command. They import torch and Hydra inside their functions."""
