"""A user's kernel as one of torch's custom ops."""

from typing import Any

from raddle.api.arguments import Described, View
from raddle.api.kernel import OPTIONS, Kernel


def custom_op(name: str, kernel: Kernel, /, *examples: Any, **constants: Any) -> Any:
    """Registers a kernel with torch, so that `torch.compile` and `torch.vmap` can take code that calls it.

    Args:
        name: The op's name in torch, as "namespace::name".
        kernel: A function that is decorated with `@rd.kernel`.
        examples: One for each of the kernel's arguments, to show which are arrays, which scalars and which None.
            Arrays may be `rd.spec`s. There can be no tuples.
        constants: The kernel's keywords, which are the same in every call of the op.

    Returns:
        The custom op. It takes the kernel's arguments, and returns nothing.
    """
    import torch  # here, since it is optional

    from raddle.ops import tangents, transforms

    if not isinstance(kernel, Kernel):
        raise TypeError(f"custom_op takes a function decorated with @rd.kernel, not {type(kernel).__name__}")
    if any(isinstance(x, tuple) for x in examples):
        raise TypeError("a custom op takes arrays, scalars and None, and no tuples")
    traced = kernel._traceable(examples, {key: x for key, x in constants.items() if key not in OPTIONS})
    written = {array.name for _, program in traced for array in program.written}  # whichever values are chosen
    call = kernel._call(kernel._bind(examples, constants)[0])
    declarations = []
    for index, (parameter, example) in enumerate(zip(call.names, call.described)):
        kind = f"Tensor(a{index}!)" if parameter in written else _schema_type(example)
        declarations.append(f"{kind} {parameter}")
    schema = f"({', '.join(declarations)}) -> ()"

    def run(*given: Any) -> None:
        tangents.refuse(name, given)
        kernel(*given, **constants)

    definition = torch.library.custom_op(name, run, mutates_args=written, schema=schema)
    definition.register_fake(lambda *given: tangents.refuse_fake(name, given))
    transforms.register(definition)
    return definition


def _schema_type(example: Described) -> str:
    """Returns the type, in torch's schemas, of an argument that the kernel does not write."""
    if isinstance(example, View):
        return "Tensor"
    return "Tensor?" if example is None else "Scalar"
