"""Layers that hand a state from token to token: short convolutions, and linear attention by the gated delta rule."""
