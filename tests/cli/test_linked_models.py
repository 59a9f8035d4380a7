"""`plan --firmware` and memplan_add_model, on this machine. tests/edge has the
same on a Cortex-M4."""

import os
import re

from harness import FIXTURES, CommandTest, read_npy
from int8_net import write_case
from test_embedding import installation, shell

PROJECT = """
cmake_minimum_required(VERSION 3.22)
project(both LANGUAGES C CXX)
find_package(memplan REQUIRED COMPONENTS reference)
memplan_add_model(first net1.tflite OPTIONS --pool fast=2KiB --pool slow)
memplan_add_model(second net2.tflite OPTIONS --input-policy external ${MORE})
add_executable(both main.c)
target_link_libraries(both PRIVATE first second)
"""
MAIN = r"""
#include <stdio.h>
#include <string.h>

#include "first.h"
#include "second.h"

static void Print(memplan_tensor tensor) {
  for (size_t i = 0; i < tensor.bytes; ++i) printf("%d ", ((int8_t*)tensor.data)[i]);
  puts("");
}

int main(void) {
  static char input[4096];
  const memplan_region region = {input, fread(input, 1, sizeof input, stdin)};
  if (first_run(NULL) == MEMPLAN_OK || first_init(NULL) || second_init(NULL)) return 1;
  if (second_run(NULL) == MEMPLAN_OK || second_bind(&region, NULL)) return 2;
  if (first_input(FIRST_INPUT_COUNT).present) return 3;
  memcpy(first_input(0).data, input, region.bytes);
  if (first_run(NULL) || second_run(NULL)) return 4;
  Print(first_output(0));
  Print(second_output(0));
  return 0;
}
"""


class LinkedModelTest(CommandTest):
    def setUp(self):
        super().setUp()
        self.model, self.input, raw = write_case(self.tmp, 1)
        (self.tmp / "input.raw").write_bytes(raw)

    def on_the_cpu(self, model):
        files = ("-o", self.plan, "--weights-out", self.weights)
        self.call("plan", model, "--runtime", "memplan", *files)
        files = ("--weights", self.weights, "--input", self.input)
        self.call("run", self.plan, *files, "--output-dir", self.out)
        return read_npy(self.out / "output_0.npy")[2]

    def test_two_models_share_a_program_and_follow_their_files(self):
        prefix = installation() / "prefix"
        second, _, _ = write_case(self.tmp, 2)
        self.write("CMakeLists.txt", PROJECT)
        self.write("main.c", MAIN)
        flags = os.environ.get("CFLAGS", "") + " -Wall -Wpedantic -Werror"
        shell(
            f'cmake -B b -G Ninja -DCMAKE_PREFIX_PATH="{prefix}" '
            f'-DCMAKE_C_FLAGS="{flags}"',
            self.tmp,
        )

        def check():
            lines = shell("ninja -C b >&2; b/both <input.raw", self.tmp).splitlines()
            for line, model in zip(lines, (self.model, second), strict=True):
                self.assertEqual(list(map(int, line.split())), self.on_the_cpu(model))

        check()
        second.write_bytes(write_case(self.tmp, 3)[0].read_bytes())
        check()
        said = shell("cmake b '-DMORE=--capacity;1KiB'; ! ninja -C b", self.tmp)
        self.assertIn("Does not fit", said)

    def test_the_source_names_only_the_kernels_that_the_plan_uses(self):
        self.call("plan", self.model, "--firmware", "net.c")
        source = (self.tmp / "net.c").read_text()
        self.assertEqual(
            re.findall(r"extern .* memplan_routine_(\w+);", source),
            ["byte_conv", "byte_sum", "depthwise", "integer_pool", "integer_softmax"],
        )

    def test_the_report_gives_flash_and_ram_and_the_capacity_bounds_the_ram(self):
        plan = ("plan", self.model, "--as-given", "--firmware", "net.c")
        report = self.report(*plan, "--reserve", 100)
        flash, ram = report["flash_bytes"], report["ram_bytes"]
        self.assertGreater(flash, report["weight_bytes"])
        self.assertGreater(ram, report["arena_bytes"])
        self.assertEqual(report["required_bytes"], ram + 100)
        header = (self.tmp / "net.h").read_text()
        self.assertIn(f"NET_FLASH_BYTES {flash}\n#define NET_RAM_BYTES {ram}\n", header)
        text = self.call(*plan, "--capacity", ram)
        self.assertRegex(text, f"flash .* {flash:,} .*\nRAM .* {ram:,} ")
        self.call(*plan, "--capacity", ram - 1, status=1, says=["+ runtime"])
        on_cpu = self.report("plan", self.model, "--runtime", "memplan")
        self.assertEqual((on_cpu["flash_bytes"], on_cpu["ram_bytes"]), (None, None))

    def test_the_header_and_the_report_give_the_scales_of_ports(self):
        report = self.report("plan", self.model, "--firmware", "net.c")
        shares = report["entry_points"][0]["outputs"][1]
        self.assertEqual((shares["scale"], shares["zero_point"]), (1 / 256, -128))
        header = (self.tmp / "net.h").read_text()
        self.assertIn("NET_INPUT_0_SCALE 5.00000007e-02f\n", header)
        self.assertIn("NET_OUTPUT_1_SCALE 3.90625000e-03f\n", header)
        self.assertIn("NET_OUTPUT_1_ZERO_POINT (-128)\n", header)

    def test_a_plan_for_the_host_points_to_memplans_runtime(self):
        plan, says = ("plan", self.model), ["--runtime memplan"]
        self.call(*plan, "--arena-budget", "1KiB", status=1, says=says)
        self.call(*plan, "--target", "cpu", status=2, says=says)

    def test_rewrites_leave_room_for_the_runtime(self):
        plan = ("plan", self.model, "--firmware", "net.c")
        least = self.report(*plan, "--arena-budget", "min")["ram_bytes"]
        most = self.report(*plan)["ram_bytes"]
        self.assertLess(least, most)
        self.call(*plan, "--capacity", most - 1, says=["Fits"])

    def test_what_firmware_cannot_hold_is_refused(self):
        model = FIXTURES / "small_cnn" / "model.pt2"
        listed = self.write("l.csv", "id,lower,upper,size\na,0,1,8\n")
        for arguments, says in (
            ((model, "--firmware", "net.h"), "such as model.c"),
            ((model, "--firmware", 'n"\n#error.c'), "cannot include"),
            ((model, "--firmware", "memplan.c"), "memplan's own"),
            ((model, "--firmware", "n.c", "--target", "cpu"), "--target cortex-m4"),
            ((model, "--firmware", "n.c", "--weights-in", "ram"), "--weights-in rom"),
            ((model, "--firmware", "n.c", "--header", "n.h"), "--header"),
            ((self.model, "--firmware", "n.c", "--runtime", "host"), "--runtime"),
            ((model, model, "--firmware", "n.c"), "one rank"),
            ((listed, "--firmware", "n.c"), "cannot run it"),
        ):
            self.call("plan", *arguments, status=2, says=[says])
        self.assertFalse((self.tmp / "n.c").exists())

    def test_it_replaces_only_its_own_files(self):
        for name in "main.c", "main.h":
            own = self.write(name, "int mine;\n")
            self.call("plan", self.model, "--firmware", "main.c", status=2, says=[name])
            self.assertEqual(own.read_text(), "int mine;\n")
            own.unlink()
        for _ in range(2):
            self.call("plan", self.model, "--firmware", "main.c")

    def test_cuda_refuses_an_integer_convolution_by_name(self):
        plan = ("plan", self.model, "--runtime", "memplan", "--target", "cuda")
        self.call(*plan, status=2, says=["CONV_2D", "--target cpu"])
