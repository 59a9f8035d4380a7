"""Running plans from Python. scripts/test-packages runs it outside the checkout."""

import os
import signal
import subprocess
import sys
import threading
from concurrent.futures import ThreadPoolExecutor

import llama_files
import llama_reference
import memplan
import numpy as np
import tflite_models
from harness import FIXTURES, CommandTest, numbered
from onnx_writer import graph, info, model, node

CNN = FIXTURES / "small_cnn" / "model.pt2"


def arrays(fixture, stem):
    return [np.load(path) for path in numbered(FIXTURES / fixture, stem)]


def assert_close(got, wanted):
    np.testing.assert_allclose(got, wanted, rtol=1e-4, atol=1e-5)


class RunningTest(CommandTest):
    def onnx(self, shape, nodes, outputs, **options):
        main = graph([info("a", shape), info("b", shape)], nodes, outputs)
        (self.tmp / "m.onnx").write_bytes(model(main))
        return memplan.compile(self.tmp / "m.onnx", **options)

    def test_fixtures_give_their_outputs_and_keep_their_inputs(self):
        for name in ("small_cnn", "outputs", "mutations", "no_nodes", "empty_things"):
            for policy in ("overwrite", "external"):
                with self.subTest(name=name, policy=policy):
                    path = FIXTURES / name / "model.pt2"
                    inputs = arrays(name, "input")
                    outputs = memplan.compile(path, input_policy=policy).run(inputs)
                    present = [output for output in outputs if output is not None]
                    for got, want in zip(present, arrays(name, "output"), strict=True):
                        assert_close(got, want)
                    np.testing.assert_equal(inputs, arrays(name, "input"))

    def test_a_plan_or_its_files_load(self):
        plan = memplan.plan(CNN, output=self.plan, weights_out=self.weights)
        (x,), (wanted,) = arrays("small_cnn", "input"), arrays("small_cnn", "output")
        for loaded in memplan.load(plan), memplan.load(self.plan, self.weights):
            (port,) = loaded.inputs()
            self.assertEqual((port.dtype, port.shape), ("float32", x.shape))
            assert_close(loaded(**{port.name: x}), wanted)
        with self.assertRaisesRegex(memplan.BadInputError, "weights file"):
            memplan.load(self.plan)
        with self.assertRaisesRegex(memplan.BadInputError, "not written for"):
            memplan.load(self.plan, self.plan)

    def test_outputs_outlast_the_next_call_and_the_model(self):
        a, b = np.ones((2, 200, 200), np.float32)
        with self.onnx([200, 200], [node("Add", "a b", "c")], "c") as add:
            first, second = add(a, b), add(a, b=2 * b)
        self.assertEqual((first.mean(), second.mean()), (2, 3))
        with self.assertRaisesRegex(memplan.BadInputError, "closed"):
            add(a, b)

    def test_out_may_be_an_input_or_misaligned(self):
        nodes = [node("MatMul", "a b", "c"), node("MatMul", "b a", "d")]
        both = self.onnx([9, 9], nodes, "c d")
        a, b = np.random.default_rng(0).random((2, 9, 9), np.float32)
        wanted = [a @ b, b @ a]
        odd = np.ndarray((9, 9), np.float32, bytearray(400), offset=1)
        for out in ([np.empty_like(a), None], [odd, None], [a, b]):
            got = both.run({"b": b, "a": a}, out=out)
            self.assertIs(got[0], out[0])
            assert_close(got, wanted)

    def test_wrong_arrays_are_refused_by_name(self):
        add = self.onnx([2, 3], [node("Add", "a b", "c")], "c")
        a = np.zeros((2, 3), np.float32)
        for b, error, says in (
            (a.astype("f8"), ValueError, r"'b' must be float32 \[2, 3\], not float64"),
            (a.astype(">f4"), ValueError, "not >f4"),
            (a.reshape(3, 2), ValueError, r"not float32 \[3, 2\]"),
            (np.asfortranarray(a), ValueError, "'b' must be contiguous"),
            (a.tolist(), TypeError, "'b' must be a NumPy array, not list"),
        ):
            self.assertRaisesRegex(error, says, add, a, b)
        self.assertRaisesRegex(TypeError, "inputs are: a, b", add, a, a=a)
        self.assertRaisesRegex(TypeError, "list of 1", add.run, [a, a], out=a)
        self.assertRaisesRegex(ValueError, "only: ", add.run, [a, a], entry="x")
        self.assertRaisesRegex(ValueError, "no lane 1", add.run, [a, a], lane=1)
        a.flags.writeable = False
        self.assertRaisesRegex(ValueError, "read-only", add.run, [a, a], out=[a])

    def test_state_lasts_until_it_is_reset(self):
        stateful = memplan.compile(FIXTURES / "mutations" / "model.pt2")
        inputs = arrays("mutations", "input")
        first = stateful.run(inputs)
        self.assertRaises(
            AssertionError, assert_close, stateful.run(inputs)[0], first[0]
        )
        stateful.reset()
        np.testing.assert_equal(stateful.run(inputs), first)

    def test_a_tflite_variable_starts_once(self):
        path, step = self.tmp / "m.tflite", np.array([1, -1], np.float32)
        for computed in (False, True):
            path.write_bytes(tflite_models.counter(computed).file())
            counter = memplan.compile(path)
            totals = [counter(step).tolist() for _ in range(3)]
            self.assertEqual(totals, [[5, 7], [6, 6], [7, 5]])

    def test_threads_take_turns(self):
        nodes = [node("MatMul", "a b", "c"), node("MatMul", "c b", "d")]
        twice = self.onnx([64, 64], nodes, "d")
        eye = np.eye(64, dtype=np.float32)
        with ThreadPoolExecutor(4) as pool:
            results = pool.map(lambda n: twice(n * eye, eye), range(100))
            self.assertEqual([each[5, 5] for each in results], list(range(100)))

    def test_a_call_releases_the_gil(self):
        add = self.onnx([4], [node("Add", "a b", "c")], "c")
        a = np.zeros(4, np.float32)
        go, ran = threading.Event(), []
        other = threading.Thread(target=lambda: ran.append(go.wait()))
        self.addCleanup(sys.setswitchinterval, sys.getswitchinterval())
        # Now only a call that gives the GIL up lets the other thread run.
        sys.setswitchinterval(1000)
        other.start()
        go.set()
        self.assertTrue(any(add(a, a) is not None and ran for _ in range(200_000)))

    def test_a_decoder_runs_on_several_ranks_in_bfloat16(self):
        config = llama_files.config()
        tensors = llama_files.write(self.tmp / "model", config)
        decoder = memplan.compile(
            self.tmp / "model", mode="decode", seq=32, batch=2, tp=2, dtype="bf16"
        )
        ids = np.arange(64).reshape(2, 32) % 37
        logits, _ = decoder(ids, positions=np.array([0, 0]), lengths=np.array([3, 11]))
        self.assertEqual(logits.dtype.name, "bfloat16")
        wanted = llama_reference.logits(config, tensors, ids[1, :11].tolist())[-1]
        np.testing.assert_allclose(logits[1, 0].astype("f4"), wanted, atol=0.2)

    def test_a_forked_child_is_refused(self):
        add = self.onnx([4], [node("Add", "a b", "c")], "c")
        if (child := os.fork()) == 0:
            try:
                add.reset()
            except RuntimeError:
                os._exit(0)
            os._exit(1)
        self.assertEqual(os.waitpid(child, 0)[1], 0)

    def test_a_forked_child_can_load_it_anew(self):
        model = memplan.compile(CNN, threads=2)
        if (child := os.fork()) == 0:
            signal.alarm(20)
            model = memplan.compile(CNN, threads=2)
            model.close()
            os._exit(0)
        self.assertEqual(os.waitpid(child, 0)[1], 0)

    def test_planning_does_not_import_numpy(self):
        script = f"import memplan, sys; memplan.plan({str(CNN)!r})\n"
        script += "assert 'numpy' not in sys.modules"
        subprocess.run([sys.executable, "-c", script], check=True)
