"""From exported programs to one MLIR module, in operators that IREE lowers correctly."""

from collections.abc import Callable, Sequence
from functools import partial
from typing import Any

import torch
from iree.compiler import ir
from iree.compiler.extras.fx_importer import FxImporter, FxImporterHooks
from torch import Tensor
from torch.export import ExportedProgram
from torch.export.graph_signature import InputKind

SCOPE = "model"  # Of the parameters, as in `--parameters=model=FILE`.

aten = torch.ops.aten
_ELEMENTS = {torch.uint8: "i8", torch.float32: "f32"}
_BYTES = torch.uint8, torch.int8


def _on_bits(operator: Callable[[Tensor, Tensor], Tensor], a: Tensor | int, b: Tensor | int) -> Tensor:
    """IREE lacks most spellings of these, and shifts a uint8 as if it had a sign."""
    dtype = torch.result_type(a, b)
    wide = torch.int32 if dtype in _BYTES else dtype
    operands = (x.to(wide) if isinstance(x, Tensor) else torch.full((), x, dtype=wide) for x in (a, b))
    return operator(*operands).to(dtype)


def _arithmetic(operator: Callable[[Tensor, Tensor], Tensor], a: Tensor, b: Tensor | int, **options: Any) -> Any:
    """Between bytes and a number, it crashes the compiler."""
    return _on_bits(operator, a, b) if a.dtype in _BYTES and type(b) is int and not options else NotImplemented


def _arange(*bounds: int, dtype: torch.dtype | None = None, **options: Any) -> Any:
    """So does counting in bytes."""
    return torch.arange(*bounds, **options).to(dtype) if dtype == torch.uint8 else NotImplemented


def _index(table: Tensor, indices: list[Tensor | None]) -> Any:
    """IREE takes only int64 indices, and only one if their size varies."""
    match indices:
        case [Tensor(dtype=torch.int32) as codes]:
            return table[codes.long()]
        case [Tensor(dtype=torch.int32) as rows, Tensor(dtype=torch.int32) as columns]:
            return table.flatten(0, 1)[(rows * table.shape[1] + columns).long()]
    return NotImplemented


def _index_put(cache: Tensor, indices: list[Tensor | None], values: Tensor) -> Any:
    """IREE cannot skip an axis between two that are indexed, so the heads get an index too."""
    match indices:
        case [Tensor() as rows, None, Tensor() as slots]:
            return cache.index_put((rows[..., None], torch.arange(cache.shape[1]), slots[..., None]), values)
    return NotImplemented


def _as_strided(tensor: Tensor, shape: list[int], strides: list[int], offset: int | None = None) -> Any:
    """With the tensor's own strides it is only a hint for Inductor. IREE would make a gather of it, and fail."""
    same = (tuple(shape), tuple(strides), offset) == (tensor.shape, tensor.stride(), None)
    return tensor.view(shape) if same else NotImplemented


_BITS = {
    aten.bitwise_and.Tensor: (aten.__and__.Scalar, aten.__and__.Tensor),
    aten.bitwise_or.Tensor: (aten.__or__.Scalar, aten.__or__.Tensor),
    aten.bitwise_xor.Tensor: (aten.__xor__.Scalar, aten.__xor__.Tensor),
    aten.bitwise_right_shift.Tensor: (aten.__rshift__.Scalar, aten.__rshift__.Tensor),
    aten.bitwise_left_shift.Tensor: (
        aten.__lshift__.Scalar,
        aten.__lshift__.Tensor,
        aten.bitwise_left_shift.Scalar_Tensor,
    ),
}
_REWRITES: dict[Any, Callable[..., Any]] = {
    **{spelling: partial(_on_bits, operator) for operator, spellings in _BITS.items() for spelling in spellings},
    **{operator: partial(_arithmetic, operator) for operator in (aten.add.Tensor, aten.mul.Tensor)},
    aten.arange.start_step: _arange,
    aten.as_strided.default: _as_strided,
    aten.index.Tensor: _index,
    aten.index_put.default: _index_put,
}


class Module(FxImporterHooks):
    """Its weights are named parameters, which the runtime reads from their file."""

    def __init__(self) -> None:
        self._declared: set[str] = set()
        self._importer = FxImporter(hooks=self)

    def add(self, name: str, program: ExportedProgram, weights: Sequence[str]) -> None:
        """A function that takes the program's arguments but the last ones, which are `weights`."""
        program = program.run_decompositions(_REWRITES)
        arguments = [spec for spec in program.graph_signature.input_specs if spec.kind == InputKind.USER_INPUT]
        for spec, weight in zip(arguments[-len(weights) :], weights, strict=True):
            spec.kind, spec.target = InputKind.PARAMETER, weight
        self._importer.import_program(program, func_name=name, import_symbolic_shape_expressions=True)

    def resolve_input(self, gni: Any, value: Any, info: Any) -> ir.Value:
        name, tensor = info.input_spec.target, info.node.meta["val"]
        kind = f"tensor<{'x'.join(map(str, tensor.shape))}x{_ELEMENTS[tensor.dtype]}>"
        if name not in self._declared:
            self._declared.add(name)
            source = f'util.global private @"{name}" = #flow.parameter.named<"{SCOPE}"::"{name}"> : {kind}'
            ir.InsertionPoint.at_block_begin(self._importer.module.body).insert(ir.Operation.parse(source))
        symbol = {"global": ir.FlatSymbolRefAttr.get(name)}
        load = ir.Operation.create("util.global.load", [ir.Type.parse(kind)], attributes=symbol)
        return ir.Operation.create("torch_c.from_builtin_tensor", [info.ir_type], [load.result]).result

    def text(self) -> str:
        return str(self._importer.module_op)
