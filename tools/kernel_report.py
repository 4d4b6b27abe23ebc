"""`make kernel-report`: what each shipped kernel costs once compiled. Needs no GPU."""

import argparse
from collections.abc import Iterator, Sequence
from typing import NamedTuple, cast

import torch

from luong_fused.kernels.location_config import LocationShape

from .exercises import PARTS, Exercise
from .offline import SHARED_BYTES, Launch, MachineCode, record_launches, resources

_TILE_SIZES = (
    "BLOCK",
    "BLOCK_T",
    "BLOCK_S",
    "BLOCK_KEY",
    "BLOCK_M",
    "BLOCK_N",
    "BLOCK_K",
    "BLOCK_C",
    "BLOCK_D",
)


class Row(NamedTuple):
    kernel: str
    tile: str
    shared: int
    registers: int | None = None  # the rest is read from NVIDIA machine code
    spilled: int | None = None
    load_bytes: int | None = None
    tensor_cores: bool | None = None
    slots: float | None = None


def _describe(launch: Launch, nvidia: bool, disassembles: bool) -> Row:
    constants, name = launch.launcher.constants, launch.name
    arguments = dict(zip(launch.launcher.function.arg_names, launch.tensors, strict=False))
    additive = arguments.get("v") is not None
    if name in ("step_forward", "step_backward", "sequence_forward"):
        name += " additive" if additive else " dot"
    if any(arguments.get(scratch) is not None for scratch in ("partials", "scratch")) and "forward" in name:
        name += " long"
    if "SHAPE" in constants:
        name += " I{} K{} C{}".format(*cast(LocationShape, constants["SHAPE"]))
    if name.startswith("cell"):
        name += " GRU" if arguments["cell_state"] is None else " LSTM"
    if "SOFTMAX" in constants:
        stages = [stage.lower() for stage in ("VALUES", "SOFTMAX", "QUERY") if constants[stage]]
        name += f" {stages[0]}" if len(stages) == 1 else ""
    sizes = [str(constants[name]) for name in _TILE_SIZES if name in constants]
    tile = f"{'x'.join(sizes)}, {launch.launcher.warps} warps"
    compiled = launch.compile()
    if not nvidia:
        return Row(name, tile, compiled.metadata.shared)
    if not disassembles:
        return Row(name, tile, compiled.metadata.shared, *resources(compiled))
    code, slots = MachineCode(compiled), None
    if cast(torch.Tensor, launch.tensors[0]).dtype != torch.float64:
        size = launch.launcher.get_size
        if launch.name == "step_forward":
            slots = code.slots(size("BLOCK_S") * size("BLOCK_KEY"), factored=False)
        elif launch.name == "sequence_forward" and additive:
            slots = code.slots(4 * size("NUM_GROUPS") * size("BLOCK_T") * size("BLOCK_S"), factored=True)
        elif launch.name == "additive_backward":
            slots = code.slots(size("BLOCK_S") * size("BLOCK_D"), factored=True)
    return Row(name, tile, code.shared, code.registers, code.spilled, code.widest_load, code.uses_tensor_cores, slots)


def rows(
    architecture: str,
    dtype: torch.dtype,
    width: int,
    options: bool = False,
    parts: Sequence[Exercise] = PARTS,
    disassembles: bool = True,
) -> Iterator[Row]:
    """One row for each kernel that the `parts` compile."""
    with record_launches(architecture) as launches:
        for part in parts:
            part(dtype, width, options=options)
        for launch in {launch.variant: launch for launch in launches}.values():
            yield _describe(launch, architecture.startswith("sm_"), disassembles)


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--architecture", nargs="+", default=["sm_90"], choices=list(SHARED_BYTES))
    parser.add_argument(
        "--dtype", nargs="+", default=["bfloat16", "float32"], choices=["bfloat16", "float16", "float32", "float64"]
    )
    parser.add_argument("--width", nargs="+", default=[512], type=int)
    parser.add_argument("--options", action="store_true", help="with separate values, masks, a window and dropout")
    arguments = parser.parse_args()
    line = "{:42} {:22} {:>7} {:>9} {:>7} {:>10} {:>12} {:>5}".format
    for architecture in arguments.architecture:
        for dtype in arguments.dtype:
            for width in arguments.width:
                print(f"\n{architecture}, {dtype}, width {width}: compiled, not run")
                print(line(*(field.replace("_", " ") for field in Row._fields)))
                for row in rows(architecture, getattr(torch, dtype), width, options=arguments.options):
                    cells = (
                        "-" if cell is None else f"{cell:.1f}" if isinstance(cell, float) else str(cell) for cell in row
                    )
                    print(line(*cells), flush=True)


if __name__ == "__main__":
    main()
