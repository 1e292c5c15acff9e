"""The files of a run folder that hold tensors. These modules import torch, so a quick command imports them late."""
