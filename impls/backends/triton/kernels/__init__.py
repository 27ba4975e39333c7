"""The code that runs on the GPU. Read `rows.py` first, and then `softmax.py`."""
