"""Reads Paddle PIR exports, as `paddle.jit.save` writes them, without Paddle."""

from pir.formats.paddle.model import load_paddle, supported_ops

__all__ = ["load_paddle", "supported_ops"]
