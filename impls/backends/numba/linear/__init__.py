"""The linear loss: matrix products fused with the cross-entropy kernel, block by block.

A block's logits are stored transposed, one row per lane, so that few classes waste no lanes.
"""
