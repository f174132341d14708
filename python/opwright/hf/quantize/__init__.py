"""Choosing the layers that become int8, smoothing them and converting them. Private."""
