"""Small changes to a model, some of which TFLite Micro cannot run."""

import numpy as np
from networks import file_of, schema

TYPES = "float32 float16 float64 int8 uint8 int16 uint16 int32 uint32 int64 bool"


def parse(data):
    return schema.ModelT.InitFromPackedBuf(data, 0)


def repeated(data, times):
    """Each operator runs many times, so a small error in its data adds up."""
    model = parse(data)
    main = model.subgraphs[0]
    main.operators = [op for op in main.operators for _ in range(times)]
    return file_of(model)


def type_of(tensor):
    (name,) = (k for k, v in vars(schema.TensorType).items() if v == tensor.type)
    return name.lower()


def values_of(model, tensor):
    """None unless it is a constant of a type that NumPy has."""
    data = model.buffers[tensor.buffer].data
    if data is None or type_of(tensor) == "int4":
        return None
    return np.frombuffer(bytes(data), type_of(tensor)).reshape(tensor.shape)


def retype(model, tensor, dtype):
    values = values_of(model, tensor)
    tensor.type = getattr(schema.TensorType, dtype.upper())
    if values is not None:
        data = values.astype(dtype).tobytes()
        model.buffers[tensor.buffer].data = np.frombuffer(data, np.uint8)
    tensor.quantization = None
    if dtype in ("int8", "uint8", "int16"):
        scale, zero = (2**-15, 0) if dtype == "int16" else (2**-8, -128)
        tensor.quantization = schema.QuantizationParametersT(
            scale=[scale], zeroPoint=[zero if values is None else 0]
        )


def with_other_types(data):
    """All tensors of the first input's type get another."""
    for dtype in TYPES.split():
        model = parse(data)
        main = model.subgraphs[0]
        old = main.tensors[main.inputs[0]].type
        for tensor in main.tensors:
            if tensor.type == old:
                retype(model, tensor, dtype)
        yield f"all {dtype}", file_of(model), {}


def with_one_change(data):
    """Each is a name, a file, and the inputs that stand for former constants."""

    def computed(model, tensor):
        main, values = model.subgraphs[0], values_of(model, tensor)
        if values is None:
            return None
        tensor.buffer = 0
        main.inputs = [*main.inputs, main.tensors.index(tensor)]
        return {len(main.inputs) - 1: values}

    def typed(dtype):
        def change(model, tensor):
            if type_of(tensor) in (dtype, "int4"):
                return None
            retype(model, tensor, dtype)
            return {}

        return change

    def scheme(field, function):
        def change(_, tensor):
            if tensor.quantization is None:
                return None
            old = np.array(getattr(tensor.quantization, field))
            setattr(tensor.quantization, field, function(old))
            return {}

        return change

    def constant_state(_, tensor):
        was, tensor.isVariable = tensor.isVariable, False
        return {} if was else None

    changes = {dtype: typed(dtype) for dtype in ("float32", "int8", "int16", "int64")}
    changes["scale"] = scheme("scale", lambda scales: 1.5 * scales)
    changes["zero"] = scheme("zeroPoint", lambda zeros: zeros + 1)
    changes["unquantised"] = scheme("scale", lambda _: None)
    changes |= {"computed": computed, "stateless": constant_state}
    for index in range(len(parse(data).subgraphs[0].tensors)):
        for name, change in changes.items():
            model = parse(data)
            given = change(model, model.subgraphs[0].tensors[index])
            if given is not None:
                yield f"{name} t{index}", file_of(model), given
