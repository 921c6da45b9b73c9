"""Take FP8 state that was recorded on an H100 through real DCP, on two CPU processes."""

import sys
import tempfile
from pathlib import Path

import torch
import torch.distributed as dist
import torch.distributed.checkpoint as dcp

# Only the tests know how to build Transformer Engine modules without a GPU.
sys.path.insert(0, str(Path(__file__).resolve().parents[1] / "tests"))
from support.cpu_training import dcp_load, live_values  # noqa: E402
from support.frozen_samples import DATA, recorded_model  # noqa: E402
from support.without_gpu import without_gpu  # noqa: E402


def main() -> None:
    dist.init_process_group("gloo")
    with without_gpu(), tempfile.TemporaryDirectory() as own_folder:
        folder = [own_folder]
        dist.broadcast_object_list(folder)
        model = dcp_load(recorded_model(), DATA / "format-1/dcp")
        dcp.save({"model": model.state_dict()}, checkpoint_id=folder[0])
        resumed = live_values(dcp_load(recorded_model(), folder[0]))
    recorded = torch.load(DATA / "format-1/live.pt")
    if any(not torch.equal(resumed[key], value) for key, value in recorded.items()):
        sys.exit("The FP8 state differs from the recorded one.")
    if dist.get_rank() == 0:
        print("Instead, two processes load a checkpoint from an H100, save it and load it again.")
        print(f"\n{'first scale of':<14}  {'on the H100':>20}  {'after DCP':>20}")
        for key in filter(lambda key: "scale" in key, recorded):
            print(f"{key:<14}  {recorded[key][0]:>20.10f}  {resumed[key][0]:>20.10f}")
        print("\nEvery scale and amax history is identical, bit for bit.")
    dist.destroy_process_group()


if __name__ == "__main__":
    main()
