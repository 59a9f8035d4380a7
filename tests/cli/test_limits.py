"""Past a limit of docs/formats.md, a file is refused before it is parsed."""

import os

from harness import FIXTURES, CommandTest
from llama_files import config, write

GIB = 1 << 30


class LimitTest(CommandTest):
    def sparse(self, name, start, size):
        path = self.write(name, start)
        os.truncate(path, size)
        return path

    def test_an_endless_stream(self):
        self.call("plan", "/dev/zero", status=2, says=["/dev/zero", "1 GiB"])

    def test_a_short_stream_is_read(self):
        text = "id,lower,upper,size\na,0,1,8\n"
        report = self.report("plan", "/dev/stdin", input=text)
        self.assertEqual(report["arena_bytes"], 8)

    def test_a_list(self):
        path = self.sparse("list.csv", "id,lower,upper,size\n", GIB + 1)
        self.call("plan", path, status=2, says=["list.csv", "1024 MiB"])

    def test_a_baseline(self):
        path = self.sparse("base.json", "{", GIB)
        model = FIXTURES / "swap" / "model.pt2"
        self.call("check", model, "--baseline", path, status=2, says=["256 MiB"])

    def test_prompts(self):
        write(self.tmp / "model", config("llama"))
        files = ("-o", self.plan, "--weights-out", self.weights)
        self.call("plan", "model", "--mode", "decode", "--seq", 8, *files)
        path = self.sparse("prompts.txt", "1 2", GIB)
        flags = ("--weights", self.weights, "--max-new-tokens", 1, "--prompts", path)
        self.call("generate", self.plan, *flags, status=2, says=["256 MiB"])

    def test_a_checkpoint_s_index(self):
        write(self.tmp / "model", config("llama"))
        (self.tmp / "model" / "model.safetensors").unlink()
        self.sparse("model/model.safetensors.index.json", "{", GIB)
        flags = ("--seq", 8, "--weights-out", self.weights)
        self.call("plan", "model", *flags, status=2, says=["index.json", "100 MiB"])

    def test_an_onnx_file(self):
        path = self.sparse("model.onnx", "", 2 * GIB)
        self.call("plan", path, status=2, says=["2 GiB"])
