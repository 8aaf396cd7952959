"""The code that needs torch. The public functions in `_api.py` only import torch when they are called."""
