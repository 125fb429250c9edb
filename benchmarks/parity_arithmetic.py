"""How far the simulated NPU's outputs are from the reference kernels', beside XNNPACK's.

python -m benchmarks.parity_arithmetic MODEL... [--fault NAME]...
"""

import argparse

import numpy as np
from ai_edge_litert.interpreter import Interpreter, OpResolverType

from fixtures.sim import local_interpreter, simulated
from pytest_npu.checks.parity.inputs.generate import generate
from pytest_npu.model import Model
from pytest_npu.model.tflite.edit import cut, repair

SAMPLES = 16
#: These hide or magnify an error, so the model ends before them.
_LAST = ("SOFTMAX", "ARG_MAX", "TFLite_Detection_PostProcess", "DEQUANTIZE")


def trunk(model):
    graph = model.subgraphs[0]
    last = {n for op in graph.operators if op.name in _LAST for n in op.outputs}
    ends = [
        n
        for op in graph.operators
        if last & set(op.outputs) and not last & set(op.inputs)
        for n in op.inputs
        if graph.tensors[n].scales and not graph.tensors[n].is_constant
    ]
    return cut(model, graph.inputs, ends or graph.outputs)


def outputs(interpreter, samples):
    interpreter.allocate_tensors()
    results = []
    for sample in samples:
        for detail, values in zip(interpreter.get_input_details(), sample.inputs, strict=True):
            interpreter.set_tensor(detail["index"], values)
        interpreter.invoke()
        results += [interpreter.get_tensor(d["index"]) for d in interpreter.get_output_details()]
    return np.concatenate([result.ravel() for result in results]).astype(float)


def errors(control, model, faults, count=SAMPLES):
    """The RMS error in steps: XNNPACK's, the simulator's by default, and under each fault."""
    model = trunk(repair(model))
    graph = model.subgraphs[0]
    samples = list(generate(graph, [graph.tensors[n].shape for n in graph.inputs], count, 0, 0))
    reference = {"experimental_op_resolver_type": OpResolverType.BUILTIN_REF}
    truth = outputs(Interpreter(model_content=model.data, **reference), samples)
    results = [outputs(Interpreter(model_content=model.data), samples)]
    for active in ([], *([fault] for fault in faults)):
        control.set_faults(active)
        results.append(outputs(local_interpreter(control, model.data), samples))
    return [float(np.sqrt(np.mean((result - truth) ** 2))) for result in results]


def main():
    parser = argparse.ArgumentParser(usage=__doc__)
    parser.add_argument("models", nargs="+", type=Model.load)
    parser.add_argument("--fault", action="append", default=[], help="one more column")
    parser.add_argument("--samples", type=int, default=SAMPLES)
    args = parser.parse_args()
    print("| Model | XNNPACK | Default |", *(f"`{fault}` |" for fault in args.fault))
    with simulated("sim-imx93") as control:
        for model in args.models:
            figures = errors(control, model, args.fault, args.samples)
            print(f"| `{model.name}` |", *(f"{x:.2f} |" for x in figures), flush=True)


if __name__ == "__main__":
    main()
