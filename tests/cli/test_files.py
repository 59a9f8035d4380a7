"""What becomes of users' files, and what foreign ones are called."""

import functools
import json
import os
import shutil
import struct
import subprocess
import time
from pathlib import Path

from harness import FIXTURES, MEMPLAN, CommandTest, write_npy
from onnx_writer import graph, info, model, node
from test_tflite import unary
from train_harness import TrainingTest

MODEL = FIXTURES / "attention" / "model.pt2"
POINTER = b"version https://git-lfs.github.com/spec/v1\noid sha256:00\nsize 9\n"


def safetensors():
    header = b'{"w":{"dtype":"U8","shape":[2],"data_offsets":[0,2]}}'
    return struct.pack("<Q", len(header)) + header + b"ab"


class ReplacingTest(TrainingTest):
    def refused(self, path, *command):
        before = path.read_bytes()
        self.call(*command, status=2, says=[path.name, "it holds"])
        self.assertEqual(path.read_bytes(), before)

    def test_no_output_replaces_a_checkpoint(self):
        run = self.prepare("attention")
        theirs = self.tmp / "theirs"
        theirs.write_bytes(safetensors())
        for command in (
            *(("plan", MODEL, flag) for flag in ("-o", "--weights-out", "--buffers")),
            ("plan", MODEL, "--header"),
            ("inspect", MODEL, "--html"),
            ("check", MODEL, "--update", "--baseline"),
            ("check", MODEL, "--capacity", "1GiB", "--markdown"),
            ("check", MODEL, "--capacity", "1GiB", "--junit"),
            ("profile", *run, "--trace"),
            ("profile", *run, "--html"),
        ):
            with self.subTest(command):
                theirs.write_bytes(safetensors())
                self.call(*command, theirs, status=2, says=["theirs"])
                self.assertEqual(theirs.read_bytes(), safetensors())

    def test_every_kind_of_model_stays_and_nothing_is_written(self):
        for name, contents in {
            "other.pt2": MODEL.read_bytes(),
            "model.onnx.data": struct.pack("<3f", 0.1, -0.2, 0.3),
            "model.safetensors": POINTER,
            "empty.onnx": b"\n",
            "w.npy": (MODEL.parent / "input_0.npy").read_bytes(),
            "config.json": b'{"model_type": "llama"}',
            "tokenizer.json": b'{"version":"1.0","model":{"type":"BPE"}}',
            "booster": b'\xef\xbb\xbf {"learner": {}, "version": [2, 0, 0]}\n',
            "dump.json": b'[\n  {"nodeid": 0}\n]\n',
            "data.jsonl": b'{"text": "a"}\n{"text": "b"}\n',
        }.items():
            with self.subTest(name):
                path = self.tmp / name
                path.write_bytes(contents)
                self.refused(path, "plan", MODEL, "-o", "p", "--weights-out", name)
                self.assertFalse((self.tmp / "p").exists())

    def test_its_own_files_are_replaced_under_any_name(self):
        files = ("-o", "plan.bin", "--weights-out", "model.safetensors")
        self.call("plan", FIXTURES / "kv_cache" / "model.pt2", *files)
        self.call("plan", MODEL, *files)
        self.prepare("attention")
        self.assertEqual((self.tmp / files[3]).read_bytes(), self.weights.read_bytes())

    def test_baselines_and_traces_are_replaced_only_by_their_kind(self):
        trace = ("profile", *self.prepare("attention"), "--trace")
        update = ("check", MODEL, "--update", "--baseline")
        for command, name in ((trace, "t.json"), (update, "b.json")):
            self.call(*command, name)
            self.call(*command, name)
            self.refused(self.tmp / name, "plan", MODEL, "-o", name)
        self.refused(self.tmp / "b.json", *trace, "b.json")
        self.refused(self.write("vocab.json", '{"a": 0}'), *trace, "vocab.json")
        self.call("plan", MODEL, "-o", self.write("log", "[1] not JSON\n"))

    def test_no_pickle_is_hidden_by_safetensors_of_its_name(self):
        for stem, name in (
            ("diffusion_pytorch_model", "diffusion_pytorch_model.bin"),
            ("unet", "unet.bin.index.json"),
            ("model.fp16", "pytorch_model.fp16.bin"),
        ):
            self.write(name, "theirs")
            path = self.tmp / f"{stem}.safetensors"
            self.call("plan", MODEL, "--weights-out", path, status=2, says=[name])
            self.assertFalse(path.exists())
        for _ in range(2):
            self.call("plan", MODEL, "-o", "a.bin", "--weights-out", "a.safetensors")

    def test_no_checkpoint_is_hidden(self):
        self.make_model(num_hidden_layers=1)
        self.plan_step()
        self.save_ids(1)
        self.out.mkdir()
        target = self.out / "model.safetensors"
        (self.tmp / "link").symlink_to(target)
        for name in ("model.safetensors.index.json", "pytorch_model.bin"):
            hidden = self.write(f"out/{name}", "{}")
            for path in (target, "link"):
                self.call("plan", MODEL, "--weights-out", path, status=2, says=[name])
            self.call(*self.command(), status=2, says=[name])
            self.assertEqual(list(self.out.iterdir()), [hidden])
            hidden.unlink()

    def test_train_replaces_only_its_own_and_only_train_does(self):
        self.make_model(num_hidden_layers=1)
        self.plan_step()
        self.save_ids(1)
        self.call(*self.command())
        self.call(*self.command())
        trained = self.out / "model.safetensors"
        self.refused(trained, "plan", MODEL, "--weights-out", trained)
        self.out = self.tmp / "model"
        self.refused(self.out / "model.safetensors", *self.command())

    def test_apply_replaces_its_input_and_its_earlier_output(self):
        first, second, third = (self.tmp / f"{name}.tflite" for name in "abc")
        first.write_bytes(unary("RELU", "TANH").file())
        second.write_bytes(unary("TANH", "RELU", "TANH").file())
        try:
            os.setxattr(first, "user.test", b"")
        except OSError:
            self.skipTest("the file system has no extended attributes")
        self.call("apply", second, "-o", second)
        self.refused(second, "apply", first, "-o", second)
        for source in (first, second, first):
            self.call("apply", source, "-o", third)
        shutil.copyfile(second, third)
        self.refused(third, "apply", first, "-o", third)
        self.call("apply", second, "-o", third)


def change_a_byte(path):
    with path.open("r+b") as file:
        last = file.read()[-1]
        file.seek(-1, os.SEEK_END)
        file.write(bytes([last ^ 1]))


class ChangingTest(TrainingTest):
    def setUp(self):
        super().setUp()
        # Large enough to be mapped.
        self.make_model(hidden_size=32, intermediate_size=64)
        self.save_ids(1)

    def disturb(self, command, action):
        """Acts once the command computes. Gives its status and what it printed."""
        words = [MEMPLAN, *map(str, command), "--json"]
        with subprocess.Popen(
            words, cwd=self.tmp, stdout=subprocess.PIPE, stderr=subprocess.PIPE
        ) as process:
            try:
                maps = Path(f"/proc/{process.pid}/maps")
                while str(self.weights.resolve()) not in maps.read_text():
                    self.assertIsNone(process.poll())
                time.sleep(0.05)
                action()
                out, error = process.communicate(timeout=100)
            finally:
                process.kill()
        return process.returncode, json.loads(out), error.decode()

    def test_weights_that_are_cut_or_changed_end_the_command(self):
        endless = 10**9
        run = ("run", "--input", "one.npy", "--output-dir", self.out)
        write_npy(self.tmp / "one.npy", "<i8", (1, 5), [1, 2, 3, 4, 5])
        generate = ("generate", *["--prompt", "1"] * 2000, "--max-new-tokens", 500)
        train = ("train", "--input", "one.npy", "--output-dir", "trained")
        for flags, command in {
            "--seq 5": (*run, "--repeat", endless),
            "--seq 5 --tp 2": (*run, "--repeat", endless),
            "--mode decode --seq 512": generate,
            "--mode train --seq 5": (*train, "--steps", endless),
        }.items():
            for action in (change_a_byte, lambda path: os.truncate(path, 100)):
                with self.subTest(flags, action=action):
                    self.weights.unlink(missing_ok=True)
                    files = self.plan_model(f"{flags} --batch 1")
                    status, report, error = self.disturb(
                        (command[0], *files, *command[1:]),
                        functools.partial(action, self.weights),
                    )
                    self.assertEqual(status, 3, error)
                    self.assertIn(self.weights.name, error)
                    self.assertIn(self.weights.name, report["error"])
                    self.assertNotIn("outputs", report)
        self.assertEqual(list(self.tmp.glob("*/*.npy")), [])
        self.assertEqual(list((self.tmp / "trained").iterdir()), [])

    def test_a_new_plan_or_a_renamed_file_disturbs_nothing(self):
        self.plan_step()
        command = self.command("--steps", 300)
        losses = self.report(*command)["losses"]

        def replace():
            os.truncate(self.plan, 0)
            self.write("new", "other weights").rename(self.weights)

        status, report, error = self.disturb(command, replace)
        self.assertEqual((status, report["losses"]), (0, losses), error)


class ForeignTest(CommandTest):
    def test_they_are_called_what_they_are(self):
        ort = b"\x14\0\0\0ORTM\0\0"
        for name, contents, says in (
            *((f"a.{kind}", POINTER, "Git LFS") for kind in ("onnx", "pt2", "bin")),
            ("a.ort", ort, "ONNX Runtime"),
            ("b.onnx", ort, "ONNX Runtime"),
            ("a.tflite", b"<!DOCTYPE html>\n<html>", "a web page"),
            ("blob", b"GGUF\3\0\0\0", "GGUF"),
            ("blob", safetensors(), "safetensors"),
            ("blob", b"\x89HDF\r\n\x1a\n", "HDF5"),
            ("blob", b"\x08\x03\x10\x01\x42", "binary data of no format"),
            ("a.csv.gz", b"\x1f\x8b\x08\0", "an archive"),
            ("a.xlsx", b"PK\3\4", "a workbook"),
            ("a.keras", b"PK\3\4", "Keras"),
            ("saved_model.pb", b"\x08\x01\x12", "TensorFlow"),
            ("a.param", b"3 3\nInput data 0 1 data\n", "ncnn"),
            ("blob", b"7767517\n3 3\nInput data 0 1 data\n", "ncnn"),
            ("blob", b"7767517\r\n3 3\r\n", "ncnn"),
            ("model.py", b"import torch\n", "Python source"),
        ):
            (self.tmp / name).write_bytes(contents)
            for command in ("plan", "verify"):
                with self.subTest(name, says=says, command=command):
                    self.call(command, name, status=2, says=[name, says])

    def test_a_model_is_recognised_whatever_its_name(self):
        onnx = self.tmp / "relu.onnx"
        onnx.write_bytes(model(graph([info("x", [2])], [node("Relu", "x", "y")], "y")))
        for source in (MODEL, onnx, FIXTURES.parent / "released" / "config.json"):
            with self.subTest(source.name):
                total = self.report("plan", source)["total_bytes"]
                for name in ("blob", "blob.json"):
                    shutil.copy(source, self.tmp / name)
                    self.assertEqual(self.report("plan", name)["total_bytes"], total)
        shutil.copy(onnx, self.tmp / "a.mlmodel")
        self.call("plan", "a.mlmodel", status=2, says=["Core ML"])
        read, write = os.pipe()
        os.write(write, onnx.read_bytes())
        os.close(write)
        with open(read) as pipe:
            self.call("plan", "/dev/stdin", stdin=pipe, status=2, says=["a pipe"])

    def test_a_pointer_is_named_wherever_a_file_is_read(self):
        run = self.prepare("attention")
        (self.tmp / "pointer").write_bytes(POINTER)
        for at in (0, 2, 4):
            words = [*run[:at], "pointer", *run[at + 1 :], "--output-dir", self.out]
            self.call("run", *words, status=2, says=["pointer: this is a Git LFS"])

    def test_a_list_may_have_any_other_name_and_be_utf_16(self):
        for name, encoding in (("list.bin", "utf-8"), ("list", "utf-16")):
            text = "id,lower,upper,size\na,0,1,8\n"
            (self.tmp / name).write_text(text, encoding=encoding)
            self.assertEqual(self.report("plan", name)["arena_bytes"], 8)


class VersionTest(CommandTest):
    def test_a_module_that_does_not_load_is_not_listed(self):
        for name in ("cuda", "mpi"):
            self.write(f"libmemplan_{name}.so", "no library")
        text = self.call("--version", env={**os.environ, "MEMPLAN_MODULE_DIR": "."})
        self.assertIn("backends: cpu\ntransports: threads\n", text)
