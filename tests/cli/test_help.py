"""Help, and what a mistyped command line is told."""

import re
import shlex

from harness import CommandTest


class HelpTest(CommandTest):
    def commands(self):
        listing = self.call("--help").split("Subcommands:\n")[1].split("\n\n")[0]
        return re.findall(r"^  (\w+)", listing, re.MULTILINE)

    def test_every_command_has_an_example_that_parses(self):
        commands = self.commands()
        self.assertLessEqual({"plan", "profile", "check", "fit"}, set(commands))
        for command in commands:
            with self.subTest(command):
                text = self.call(command, "--help").replace("\\\n", "")
                examples = re.findall(
                    r"^  memplan (.*)", text.partition("\nExample")[2], re.MULTILINE
                )
                self.assertTrue(examples, text)
                for example in examples:
                    self.assertEqual(example.split()[0], command)
                    self.assert_lacks_only_files(example)

    def test_the_first_help_shows_where_to_start(self):
        text = self.call("--help").partition("Start here:")[2]
        examples = re.findall(r"^  memplan ([a-z].*)", text, re.MULTILINE)
        self.assertEqual([line.split()[0] for line in examples], ["inspect", "check"])
        for example in examples:
            self.assert_lacks_only_files(example)

    def assert_lacks_only_files(self, example):
        words = shlex.split(example)
        error = self.report(*words, status=2)["error"]
        self.assertNotIn("--help", error)
        self.assertTrue(any("." in word and word in error for word in words), error)

    def test_mistakes_get_a_remedy(self):
        for typed, remedy in {
            "": "name a command: plan, ",
            "inpsect m.pt2": "did you mean `memplan inspect`?",
            "rnu": "did you mean `memplan run`?",
            "help": "did you mean `memplan --help`?",
            "xyzzy": "'xyzzy' is not a command; choose plan, ",
            "m.pt2": "try `memplan inspect m.pt2`",
            "--as-given plan m.pt2": "name a command before --as-given",
            "plan m.pt2 --capasity 1MiB": "did you mean --capacity?",
            "plan --capasity=1MiB": "no flag --capasity; did you mean --capacity?",
            "plan m.pt2 --budget min": "did you mean --arena-budget?",
            "plan m.pt2 --xyzzy": "no flag --xyzzy (see `memplan plan --help`)",
            "run p --output-dir o --trace t": "--trace, which is for profile",
            "verify a.mplan b.mplan": "'b.mplan' is one argument too many",
            "apply m.tflite": "--output is required (see `memplan apply --help`)",
        }.items():
            with self.subTest(typed):
                self.call(*typed.split(), status=2, says=[remedy])
