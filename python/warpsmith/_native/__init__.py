"""Finding the toolchain, and building and loading the kernels.

Only `binding`, `loader`, `gpus` and `status` may import PyTorch: `setup.py` uses the rest where
there is none, which is also why imports within this package are relative.
"""
