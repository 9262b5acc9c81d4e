"""A user's kernel as one of torch's custom ops."""

from typing import Any

from raddle.api.kernel import OPTIONS, Kernel


def custom_op(name: str, kernel: Kernel, /, *examples: Any, **constants: Any) -> Any:
    """Registers the kernel with torch as "namespace::name", and returns that op. It takes the kernel's arguments.

    The examples, which may be `rd.spec`s, show which are arrays and which scalars. The constants are fixed.
    """
    import torch  # here, since it is optional

    from raddle.ops import transforms

    if not isinstance(kernel, Kernel):
        raise TypeError(f"custom_op takes a function decorated with @rd.kernel, not {type(kernel).__name__}")
    if any(isinstance(x, tuple) for x in examples):
        raise TypeError("a custom op takes arrays, scalars and None, and no tuples")
    call, program = kernel._trace(examples, {key: x for key, x in constants.items() if key not in OPTIONS})
    written = {array.name for array in program.written}
    types = [
        f"Tensor(a{index}!)"
        if name in written
        else "Tensor"
        if index in call.views
        else "Tensor?"
        if x is None
        else "Scalar"
        for index, (name, x) in enumerate(zip(call.names, call.described))
    ]
    schema = f"({', '.join(map('{} {}'.format, types, call.names))}) -> ()"

    def run(*given: Any) -> None:
        transforms.refuse_tangents(name, given)
        kernel(*given, **constants)

    definition = torch.library.custom_op(name, run, mutates_args=written, schema=schema)
    definition.register_fake(lambda *given: transforms.refuse_fake_tangents(name, given))
    transforms.register(definition)
    return definition
