"""The installed Python package. scripts/test-packages runs it outside the checkout."""

import html
import json
import os
import pickle
import random
import signal
import subprocess
import sys
import threading
from concurrent.futures import ThreadPoolExecutor
from itertools import combinations
from pathlib import Path
from types import SimpleNamespace

import memplan
import memplan.executorch
from harness import FIXTURES, ROOT, CommandTest

CNN = FIXTURES / "small_cnn" / "model.pt2"
CHAIN = [(0, 2, 256), (1, 3, 64), (2, 3, 192)]


def seeded_buffers(count, seed=1):
    draw = random.Random(seed).randrange
    lowers = [draw(count) for _ in range(count)]
    return [(lower, lower + draw(1, count // 4), draw(1, 9999)) for lower in lowers]


class PlanTest(CommandTest):
    def test_it_agrees_with_the_command(self):
        plan = memplan.plan(CNN, arena_budget="min", as_given=False, reserve=None)
        report = self.report("plan", CNN, "--arena-budget", "min", "-o", self.plan)
        self.assertEqual(plan.report, report)
        self.assertEqual(plan.arena_bytes, report["arena_bytes"])
        self.assertEqual(plan.data, self.plan.read_bytes())
        self.assertEqual(str(plan), self.call("plan", CNN, "--arena-budget", "min"))

    def test_it_writes_files_that_run(self):
        plan = memplan.plan(str(CNN), output=self.plan, weights_out=self.weights)
        self.assertEqual(plan.data, self.plan.read_bytes())
        inputs = ("--input", CNN.with_name("input_0.npy"), "--output-dir", self.out)
        self.call("run", self.plan, "--weights", self.weights, *inputs)
        self.assertTrue((self.out / "output_0.npy").exists())

    def test_a_mapping_repeats_its_flag(self):
        plan = memplan.plan(CNN, pool={"sram": "8KiB", "dram": None})
        self.assertEqual([p["name"] for p in plan.report["pools"]], ["sram", "dram"])

    def test_it_plans_a_config(self):
        plan = memplan.plan(ROOT / "examples" / "llama3_8b", seq=128, tp=2)
        self.assertEqual(len(plan.report["ranks"]), 2)

    def test_a_list_of_targets_is_one_setting(self):
        step = {"mode": "train", "seq": 16, "algorithm": "greedy", "lora_rank": 2}
        model = ROOT / "examples" / "llama3_8b"
        plan = memplan.plan(model, lora_targets=["v_proj", "q_proj"], **step)
        self.assertEqual(plan.report["options"]["lora_targets"], "q_proj,v_proj")

    def test_a_miss_carries_the_figures(self):
        with self.assertRaises(memplan.DoesNotFitError) as raised:
            memplan.plan(CNN, capacity=100)
        copy = pickle.loads(pickle.dumps(raised.exception))
        self.assertGreater(copy.report["total_bytes"], 100)

    def test_mistakes_are_named(self):
        with self.assertRaisesRegex(memplan.BadInputError, "absent.pt2"):
            memplan.plan("-absent.pt2")
        with self.assertRaisesRegex(memplan.BadInputError, "--arena-budget"):
            memplan.plan(CNN, arena_budgte="min")
        with self.assertRaisesRegex(memplan.BadInputError, "null"):
            memplan.plan(f"{CNN}\0")
        with self.assertRaisesRegex(TypeError, "torch.export.export"):
            memplan.plan(object())
        with self.assertRaisesRegex(OSError, "No space"):
            memplan.plan(CNN, weights_out="/dev/full")

    def test_an_option_s_type_cannot_mislead(self):
        plan = memplan.plan(CNN, as_given=1, capacity=1e6, in_place=False)
        options = plan.report["options"]
        self.assertEqual((options["as_given"], options["capacity"]), (True, 10**6))
        config = ROOT / "examples" / "llama3_8b"
        for given in (True, False, 0):
            plan = memplan.plan(config, seq=64, tp=2, sequence_parallel=given)
            wanted = ["--sequence-parallel"] if given else []
            report = self.report("plan", config, "--seq=64", "--tp=2", *wanted)
            self.assertEqual(plan.report, report)
        for wrong in (True, b"w"):
            with self.assertRaises(TypeError):
                memplan.plan(CNN, weights_out=wrong)
        with self.assertRaises(memplan.BadInputError):
            memplan.plan(CNN, output="/dev/null")

    def test_threads_get_the_same_plan(self):
        with ThreadPoolExecutor(4) as pool:
            plans = set(pool.map(lambda _: memplan.plan(CNN).data, range(8)))
        self.assertEqual(len(plans), 1)

    def test_it_draws_itself_and_names_stay_text(self):
        name = '"></iframe><script>alert(1)</script>'
        placement = memplan.place([memplan.Buffer(0, 1, 64, name)])
        frame = placement._repr_html_()
        self.assertEqual(frame.count("<"), 2)
        self.assertEqual(html.unescape(frame.split('"')[1]), placement.html())
        self.assertNotIn(name, placement.html())

    def test_the_command_is_installed(self):
        command = [Path(sys.executable).with_name("memplan"), "plan", CNN, "--json"]
        done = subprocess.run(command, capture_output=True, check=True)
        self.assertEqual(json.loads(done.stdout), memplan.plan(CNN).report)


class PlaceTest(CommandTest):
    def test_a_chain_reuses_its_input(self):
        placement = memplan.place(iter(CHAIN))
        self.assertEqual((placement.arena_bytes, placement.optimal), (320, True))

    def test_live_buffers_never_share_bytes(self):
        buffers = seeded_buffers(60)
        placement = memplan.place(buffers, algorithm="greedy")
        placed = zip(buffers, placement.offsets, strict=True)
        for (a, x), (b, y) in combinations(placed, 2):
            if a[0] < b[1] and b[0] < a[1]:
                self.assertTrue(x + a[2] <= y or y + b[2] <= x)

    def test_pins_alignments_and_pools_hold(self):
        buffers = [
            memplan.Buffer(0, 2, 10, "a,\n'b", offset=3, pool="slow"),
            memplan.Buffer(0, 2, 10, alignment=32, pool="slow"),
            memplan.Buffer(0, 2, 10),
        ]
        placement = memplan.place(buffers, pool=["fast=64", "slow"])
        self.assertEqual(placement.offsets, [3, 32, 0])
        self.assertEqual(placement.pools, ["slow", "slow", "fast"])

    def test_nothing_needs_no_bytes(self):
        self.assertEqual(memplan.place([]).offsets, [])

    def test_bad_buffers_are_refused(self):
        with self.assertRaisesRegex(memplan.BadInputError, "^buffers: line 2.*upper"):
            memplan.place([memplan.Buffer(3, 1, 8)])
        with self.assertRaises(TypeError):
            memplan.place([(0, 1, 8.5)])
        with self.assertRaisesRegex(memplan.BadInputError, "pool"):
            memplan.place([memplan.Buffer(0, 1, 8, pool="sram")])

    def test_ctrl_c_ends_a_search(self):
        # A shell starts its background jobs with SIGINT ignored.
        before = signal.signal(signal.SIGINT, signal.default_int_handler)
        self.addCleanup(signal.signal, signal.SIGINT, before)
        timer = threading.Timer(0.5, os.kill, (os.getpid(), signal.SIGINT))
        self.addCleanup(timer.cancel)
        timer.start()
        with self.assertRaises(KeyboardInterrupt):
            memplan.place(seeded_buffers(2000), time_limit=3600)


class Spec(SimpleNamespace):
    """What the algorithm uses of a TensorSpec; tests/executorch has real ones."""

    mem_id = None

    def realign(self, alignment):
        self.allocated_memory = self.size + -self.size % alignment


class ExecuTorchTest(CommandTest):
    def test_last_steps_count_and_views_follow_their_base(self):
        first, second, third = (Spec(size=10, lifetime=[i, i + 1]) for i in range(3))
        view = Spec(size=1, storage_base=second, storage_base_offset=4)
        apart = Spec(size=40, lifetime=[0, 3], mem_id=3)
        specs = [view, first, second, third, apart]
        sizes = memplan.executorch.algorithm(16, specs, type("Graph", (), {}), None, 64)
        self.assertEqual(sizes, [0, 32 + 64, 0, 48 + 64])
        self.assertEqual(first.mem_offset, third.mem_offset)
        self.assertEqual((view.mem_id, view.mem_offset), (1, second.mem_offset + 4))
