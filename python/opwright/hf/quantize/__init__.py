"""Choosing the layers to quantize, calibrating them and converting them. Private."""
