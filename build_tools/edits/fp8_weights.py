"""Mend what keeps block-scaled weights from loading."""

from ..editing import Edit

_PYTORCH = "transformer_engine/pytorch"
_DEQUANTIZE_ON_THE_GPU = """
    if src_device.type != "cuda":
        # Inside __torch_dispatch__, Tensor.to would dequantize, and so come here again.
        parts, description = tensor.__tensor_flatten__()
        on_gpu = {name: getattr(tensor, name).cuda() for name in parts}
        moved = tensor.__tensor_unflatten__(on_gpu, description, tensor.shape, None)
        return tex.dequantize(moved, torch_to_transformer_engine_dtype[dtype]).to(src_device)
"""

EDITS = [
    Edit(
        why="keep the data of a weight that broadcast_from_rank0 copies into itself",
        file=f"{_PYTORCH}/quantized_tensor.py",
        scope="QuantizedTensor.__torch_dispatch__",
        mentions="prepare_for_saving",
        action="before",
        text="""
            if func == torch.ops.aten.copy_.default and args[0] is args[1]:
                return args[0]

        """,
        hashes=("94a8b6061fc0",),
    ),
    Edit(
        why="dequantize an MXFP8 tensor that a checkpoint's reader has on the CPU",
        file=f"{_PYTORCH}/tensor/storage/mxfp8_tensor_storage.py",
        scope="_FromMXFP8Func.forward",
        mentions="cuda_tensor",
        action="replace",
        text=_DEQUANTIZE_ON_THE_GPU,
        hashes=("7b3f1186215d",),
    ),
    Edit(
        why="dequantize an NVFP4 tensor that a checkpoint's reader has on the CPU",
        file=f"{_PYTORCH}/tensor/storage/nvfp4_tensor_storage.py",
        scope="_FromNVFP4Func.forward",
        mentions="cuda_tensor",
        action="replace",
        text=_DEQUANTIZE_ON_THE_GPU,
        hashes=("11b9dd6f29b6",),
    ),
]
