"""`plan --header`, through a C and a C++ compiler."""

import csv
import shutil
import struct
import subprocess
import unittest

import tflite_models
from harness import FIXTURES, CommandTest, read_npy

STRICT = ["-Wall", "-Wextra", "-pedantic", "-Werror"]
COMPILERS = [["cc", "-std=c99"], ["c++", "-x", "c++", "-std=c++11"]]
NAMES = ["a.b", "a_b", "A B", "a_b_2", "*/ int x; /*", "what??/", "two\nlines", "é1"]
NAMES += ["日本", "?", "int", "5", "__x__", 'say "no"', "end\\", "count", "x" * 5000]


def model(name):
    return FIXTURES / name / "model.pt2"


@unittest.skipUnless(
    all(shutil.which(command[0]) for command in COMPILERS), "no C or C++ compiler"
)
class HeaderTest(CommandTest):
    def build(self, compiler, headers, body):
        includes = "".join(f'#include "{name}"\n' for name in headers)
        self.write(
            "main.c",
            f"#include <stdio.h>\n{includes}"
            '#define SHOW(x) printf("%lld\\n", (long long)(x))\n'
            f"int main(void) {{\n{body}\nreturn 0;\n}}\n",
        )
        command = [*compiler, *STRICT, "main.c", "-o", "main"]
        return subprocess.run(command, cwd=self.tmp, capture_output=True, check=False)

    def printed(self, headers, body):
        outputs = set()
        for compiler in COMPILERS:
            done = self.build(compiler, headers, body)
            self.assertEqual(done.returncode, 0, done.stderr.decode(errors="replace"))
            outputs.add(subprocess.check_output(self.tmp / "main"))
        (output,) = outputs
        return output.decode()

    def assert_values(self, headers, wanted, declarations=""):
        body = declarations + "".join(f"SHOW({text});\n" for text in wanted)
        got = map(int, self.printed(headers, body).split())
        self.assertEqual(dict(zip(wanted, got, strict=True)), wanted)

    def test_a_tensor_arena_can_be_declared(self):
        (self.tmp / "a.tflite").write_bytes(tflite_models.chain().file())
        report = self.report("plan", "a.tflite", "a.tflite", "--header", "m.h")
        wanted = {
            "sizeof arena": report["tensor_arena_bytes"],
            "M_TENSOR_ARENA_ALIGNMENT": 16,
            "M_ARENA_BYTES": report["arena_bytes"],
        }
        self.assert_values(["m.h"], wanted, "static char arena[M_TENSOR_ARENA_BYTES];")

    def test_any_name_stays_text_and_gets_a_macro_of_its_own(self):
        with open(self.tmp / "list.csv", "w", newline="", encoding="utf-8") as file:
            rows = [[name, 0, 1, (1 << 33) + i] for i, name in enumerate(NAMES)]
            csv.writer(file).writerows([["id", "lower", "upper", "size"], *rows])
        self.call("plan", "list.csv", "--header", "9 lives.h", "--buffers", "out.csv")
        with open(self.tmp / "out.csv", newline="", encoding="utf-8") as file:
            placed = list(csv.DictReader(file))
        table = self.printed(
            ["9 lives.h"],
            "const struct plan_9_lives_buffer* b = plan_9_lives_buffers;\n"
            "for (; b->name; ++b) { puts(b->name); SHOW(b->offset); SHOW(b->bytes); }",
        )
        lines = [f"{r['id'][:4095]}\n{r['offset']}\n{r['size']}\n" for r in placed]
        self.assertEqual(table, "".join(lines))
        words = {"A_B": 0, "A_B_3": 1, "A_B_2": 3, "UNNAMED_2": 9, "X": 12}
        self.assert_values(
            ["9 lives.h"],
            {f"PLAN_9_LIVES_BUFFER_{w}_BYTES": (1 << 33) + i for w, i in words.items()}
            | {"PLAN_9_LIVES_BUFFER_COUNT": len(NAMES)},
        )

    def test_two_headers_of_ranks_pools_and_nothing(self):
        ranks = model("no_nodes"), model("kv_cache")
        first = self.report("plan", *ranks, "--header", "a.h")["ranks"]
        self.write("two.csv", "id,lower,upper,size\nx,0,2,100\ny,1,3,300\n")
        self.call("plan", "two.csv", "--pool=sram=128", "--pool=dram", "--header=b.h")
        self.write("none.csv", "id,lower,upper,size\n")
        self.call("plan", "none.csv", "--header", "c.h")
        self.assert_values(
            ["a.h", "b.h", "c.h", "a.h"],
            {
                "A_RANK_COUNT": 2,
                "A_ALIGNMENT": 64,
                "A_RANK0_ARENA_BYTES": first[0]["arena_bytes"],
                "A_RANK0_STEP_COUNT": 0,
                "A_RANK1_ARENA_BYTES": first[1]["arena_bytes"],
                "A_RANK1_STATE_BYTES": 512,
                "B_POOL_SRAM_BYTES": 100,
                "b_pools[B_BUFFER_Y_POOL].bytes": 300,
                "b_buffers[1].begin": 1,
                "b_buffers[1].end": 3,
                "C_ARENA_BYTES": 0,
                "c_buffers[0].name == 0": 1,
            },
        )

    def test_outputs_that_are_views_weights_and_none(self):
        self.call("plan", model("outputs"), "--header", "m.h")
        self.assert_values(
            ["m.h"],
            {
                "M_INPUT_COUNT": 2,
                "M_OUTPUT_COUNT": 9,
                "M_OUTPUT_2_OFFSET - M_INPUT_0_OFFSET": 0,
                "M_OUTPUT_3_SPACE == M_IN_WEIGHTS": 1,
                "M_OUTPUT_5_NDIM": 0,
                "M_OUTPUT_5_ITEMSIZE": 8,
                "M_OUTPUT_8_OFFSET - M_OUTPUT_0_OFFSET": 12,
                "M_OUTPUT_8_BYTES": 12,
                "shape[0] * 10 + shape[1]": 23,
                "strides[0] * 10 + strides[1] * scalar[0]": 31,
            },
            "int64_t shape[] = M_OUTPUT_0_SHAPE, strides[] = M_OUTPUT_0_STRIDES,\n"
            "scalar[] = M_OUTPUT_5_SHAPE;\n",
        )

    def test_offsets_lead_to_the_data_in_the_weights_file(self):
        self.prepare("outputs", "--header", "m.h")
        at = int(self.printed(["m.h"], "SHOW(M_WEIGHTS_OFFSET + M_OUTPUT_3_OFFSET);"))
        self.assertEqual(
            list(struct.unpack_from("<2f", self.weights.read_bytes(), at)),
            read_npy(FIXTURES / "outputs" / "output_3.npy")[2],
        )

    def test_another_plan_under_the_same_name_does_not_compile(self):
        for folder, name in ("x", "kv_cache"), ("y", "outputs"):
            (self.tmp / folder).mkdir()
            self.call("plan", model(name), "--header", f"{folder}/m.h")
        self.assertNotEqual(
            self.build(COMPILERS[0], ["x/m.h", "y/m.h"], "").returncode, 0
        )


class FileTest(CommandTest):
    def test_it_is_reproducible_and_written_whole_or_not_at_all(self):
        path = model("kv_cache")
        self.call("plan", path, "--header", "m.h")
        first = (self.tmp / "m.h").read_bytes()
        self.call("plan", path, "--header", self.tmp / "m.h", "--threads", 1)
        self.call("plan", path, "--header", "m.h", "--arena-budget", 1, status=1)
        self.call("plan", model("meta"), "--header=m.h", "--weights-out=w", status=2)
        self.assertEqual((self.tmp / "m.h").read_bytes(), first)
        shutil.copy(path, self.tmp / "model.pt2")
        self.call("plan", "model.pt2", "--header", "model.pt2", status=2)
