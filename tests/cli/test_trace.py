"""`profile --trace`."""

import itertools
import json
import zipfile
from collections import Counter

from harness import FIXTURES, CommandTest


class TraceTest(CommandTest):
    def trace(self, arguments):
        report = self.report("profile", *arguments, "--trace", "t.json")
        self.assertEqual(report["trace"], "t.json")
        events = json.loads((self.tmp / "t.json").read_text())["traceEvents"]
        return report, *([e for e in events if e["ph"] == ph] for ph in "MXC")

    def test_slices_lie_on_named_tracks_and_counters_agree_with_the_report(self):
        report, names, slices, counters = self.trace(self.prepare("products"))

        self.assertEqual([e["args"]["name"] for e in names], ["rank 0", "stream 0"])
        self.assertEqual(
            {(e["pid"], e["tid"]) for e in slices}, {(names[1]["pid"], names[1]["tid"])}
        )
        self.assertEqual(len(slices), report["steps_run"])
        for first, second in itertools.pairwise(slices):
            self.assertGreater(first["dur"], 0)
            self.assertLess(first["ts"] + first["dur"], second["ts"])
        self.assertTrue(all(e["args"]["writes"] for e in slices))
        for name, key in {
            "measured live": "measured_live_bytes",
            "planned live": "lower_bound_bytes",
            "arena": "arena_bytes",
        }.items():
            samples = [e for e in counters if e["name"] == name]
            self.assertEqual(max(e["args"]["bytes"] for e in samples), report[key])
            self.assertEqual(samples[0]["ts"], 0)
            self.assertGreater(samples[-1]["ts"], slices[-1]["ts"])

    def test_each_iteration_of_a_loop_is_a_slice(self):
        report, _, slices, _ = self.trace(self.prepare("loops"))

        self.assertEqual(len(slices), report["steps_run"])
        step, count = Counter(e["args"]["step"] for e in slices).most_common(1)[0]
        self.assertGreater(count, 1)
        self.assertEqual(
            [e["args"]["iteration"] for e in slices if e["args"]["step"] == step],
            list(range(count)),
        )

    def test_source_lines_and_hostile_names_stay_text(self):
        arguments = self.prepare("tied_weights")
        name = '"}]\\</script>'
        frame = f'File "/a/net.py", line 7, in forward\n    {name}\n'
        with (
            zipfile.ZipFile(FIXTURES / "tied_weights" / "model.pt2") as old,
            zipfile.ZipFile(self.tmp / "m.pt2", "w") as new,
        ):
            for entry in old.namelist():
                data = old.read(entry)
                if entry.endswith("models/model.json"):
                    model = json.loads(data)
                    for node in model["graph_module"]["graph"]["nodes"]:
                        node["metadata"]["stack_trace"] = frame
                        node["metadata"]["nn_module_stack"] = "L__self__,block,Block"
                    data = json.dumps(model)
                new.writestr(entry, data)
        self.call("plan", "m.pt2", "-o", self.plan, "--weights-out", self.weights)

        args = self.trace(arguments)[2][0]["args"]

        self.assertEqual(
            (args["module"], args["source"], args["code"]), ("block", "net.py:7", name)
        )

    def test_files_are_written_together_or_not_at_all(self):
        arguments = self.prepare("products")
        before = self.plan.read_bytes()
        self.call(
            "profile", *arguments, "--trace", self.plan, "--output-dir", "out", status=2
        )
        self.assertEqual(self.plan.read_bytes(), before)
        self.assertFalse(self.out.exists())

        self.write("out", "a file where the folder should go")
        self.call(
            "profile", *arguments, "--trace", "t.json", "--output-dir", "out", status=2
        )
        self.assertFalse((self.tmp / "t.json").exists())
