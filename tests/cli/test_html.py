"""`--html`, as far as the file shows. tests/browser opens it."""

import base64
import hashlib
import json
from html.parser import HTMLParser

from harness import FIXTURES, CommandTest
from html_inputs import HEADER, HOSTILE_NAMES, hostile_model


class Page(HTMLParser):
    def __init__(self, path):
        super().__init__()
        self.tags, self.blocks = [], []
        self.text = path.read_text(encoding="utf-8")
        self.feed(self.text)
        self.style, self.raw, self.script = self.blocks
        self.data = json.loads(self.raw)

    def handle_starttag(self, tag, attrs):
        self.tags.append((tag, dict(attrs)))

    def handle_data(self, data):
        if self.cdata_elem in ("script", "style"):
            self.blocks.append(data)

    def program(self, rank=0):
        return self.data["programs"][str(self.data["ranks"][rank]["program"])]

    def buffers(self):
        """By name: the times, size and offset."""
        timeline = self.program()["timelines"][0]
        lives, times = timeline["lives"], timeline["times"]
        return {
            self.data["strings"][name]: (
                times[lives["begin"][i]],
                times[lives["end"][i]],
                lives["size"][i],
                lives["offset"][i],
            )
            for i, name in enumerate(lives.get("name", []))
        }


class HtmlTest(CommandTest):
    def page(self, *args, **expected):
        self.answer = self.report(*args, "--html", "page.html", **expected)
        return Page(self.tmp / "page.html")

    def listed(self, rows, *flags, **expected):
        path = self.write("list.csv", HEADER + rows)
        return self.page("inspect", path, *flags, **expected)

    def test_names_stay_text(self):
        path = self.tmp / "<title>.onnx"
        path.write_bytes(hostile_model())
        page = self.page("inspect", path, "--as-given")
        self.assertLessEqual(set(HOSTILE_NAMES), set(page.buffers()))
        self.assertIn("bad\ufffd\ufffd", page.buffers())
        self.assertEqual(page.data["title"], "<title>.onnx")
        self.assertNotRegex(page.raw, "[<\u2028\u2029]")
        self.assertEqual(page.tags, self.listed("a,0,1,1\n").tags)

    def test_the_policy_allows_only_the_pages_own_script_and_style(self):
        page = self.listed("a,0,1,1\n")
        (policy,) = (a["content"] for _, a in page.tags if "http-equiv" in a)
        self.assertIn("default-src 'none';", policy)
        for kind, text in (("script", page.script), ("style", page.style)):
            digest = base64.b64encode(hashlib.sha256(text.encode()).digest()).decode()
            self.assertIn(f"{kind}-src 'sha256-{digest}';", policy)
        links = [a[key] for _, a in page.tags for key in ("src", "href") if key in a]
        self.assertEqual(links, ["data:,"])
        self.assertNotRegex(page.script, "innerHTML|outerHTML|insertAdjacentHTML")

    def test_it_holds_the_plans_buffers_and_no_path(self):
        page = self.page("inspect", FIXTURES / "attention" / "model.pt2")
        self.assertEqual(page.program()["arena_bytes"], self.answer["arena_bytes"])
        self.assertTrue(self.answer["peak"]["buffers"])
        for b in self.answer["peak"]["buffers"]:
            self.assertEqual(
                page.buffers()[b["name"]],
                (b["lower"], b["upper"], b["bytes"], b["offset"]),
            )
        self.assertNotIn(str(FIXTURES), page.text)
        self.assertNotIn("measured", page.data)

    def test_integers_beyond_doubles_are_strings(self):
        big = 2**55 + 1
        page = self.listed(f"a,-3,{big},{big}\n")
        self.assertEqual(page.buffers(), {"a": (-3, str(big), str(big), 0)})

    def test_an_empty_list_has_a_page(self):
        self.assertEqual(self.listed("").buffers(), {})

    def test_a_plan_that_does_not_fit_has_a_page_that_says_so(self):
        page = self.listed("a,0,1,100\n", "--capacity", 60, status=1)
        (message,) = page.data["messages"]
        self.assertTrue(message["bad"])
        self.assertIn("Does not fit", message["text"])

    def test_each_rank_has_its_figures(self):
        models = [FIXTURES / name / "model.pt2" for name in ("swap", "attention")]
        page = self.page("inspect", *models)
        self.assertEqual(
            [page.program(rank)["total_bytes"] for rank in (0, 1)],
            [rank["total_bytes"] for rank in self.answer["ranks"]],
        )
        self.assertEqual(page.data["first_rank"], self.answer["peak_rank"])

    def test_profile_adds_what_it_measured(self):
        measured = self.page("profile", *self.prepare("attention")).data["measured"]
        self.assertEqual(measured["bytes"], self.answer["measured_bytes"])
        self.assertEqual(measured["live_bytes"], self.answer["measured_live_bytes"])

    def test_an_input_is_not_overwritten(self):
        path = self.write("list.csv", HEADER)
        self.call("inspect", path, "--html", path, status=2)
        self.assertEqual(path.read_text(), HEADER)

    def test_too_many_buffers_are_refused(self):
        rows = "".join(f"{i},{i},{i + 1},1\n" for i in range(250_001))
        path = self.write("list.csv", HEADER + rows)
        flags = ("--algorithm", "none", "--html", "page.html")
        self.call("inspect", path, *flags, status=2, says=["at most 250,000"])
        self.assertFalse((self.tmp / "page.html").exists())
