"""Gaudi's torch comes with a torchvision, which optimum-habana imports and text models never call.

PyPI's does not load beside a CPU build of torch.
"""

transforms = None
