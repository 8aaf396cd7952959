"""Everything that needs torch. `_api.py` has the public functions, which import torch only when they are called."""
