"""The importer of programs that `torch.export` made. Only `live` needs PyTorch."""

from pir.formats.torch.model import load_pt2, supported_ops

__all__ = ["load_pt2", "supported_ops"]
