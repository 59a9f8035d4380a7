"""Opens `--html` pages in headless Chromium. Opt-in: see docs/development.md."""

import os
import re
import shutil
import sys
from pathlib import Path

from playwright.sync_api import expect, sync_playwright

sys.path.insert(0, str(Path(__file__).resolve().parents[1] / "cli"))

from harness import FIXTURES, CommandTest
from html_inputs import HEADER, HOSTILE_NAMES, hostile_model, random_list
from pte_files import Method, program
from test_tflite import unary

FOUR = f"{HEADER}query,0,40,3000\nkey9,20,60,1000\nkey10,40,80,2000\nout,70,100,500\n"


class PageTest(CommandTest):
    @classmethod
    def setUpClass(cls):
        driver = sync_playwright().start()
        cls.addClassCleanup(driver.stop)
        path = os.environ.get("CHROMIUM") or shutil.which("chromium")
        cls.browser = driver.chromium.launch(executable_path=path)
        cls.addClassCleanup(cls.browser.close)

    def open(self, *args, width=1400, scheme="light"):
        """Every test also checks that its page was quiet and asked for nothing."""
        self.call(*args, "--html", "page.html")
        url = (self.tmp / "page.html").as_uri()
        self.page = page = self.browser.new_page(
            viewport={"width": width, "height": 1400}, color_scheme=scheme
        )
        requests, errors = [], []
        page.on("request", lambda request: requests.append(request.url))
        page.on("pageerror", errors.append)
        page.on("console", lambda message: errors.append(message.text))
        self.addCleanup(lambda: self.assertEqual((requests, errors), ([url], [])))
        self.addCleanup(page.close)
        self.addCleanup(self.picture)
        page.goto(url)
        return page

    def open_list(self, text, *flags, **options):
        return self.open("inspect", self.write("list.csv", text), *flags, **options)

    def picture(self):
        """Of the map, once it has been drawn again."""
        return self.page.evaluate(
            """() => new Promise((done) => requestAnimationFrame(
                () => done(document.querySelector('#map canvas').toDataURL())))"""
        )

    def shows(self, selector, text):
        expect(self.page.locator(selector)).to_contain_text(text)

    def column(self, number=1):
        return self.page.locator(
            f"#rows > * > :nth-child({number})"
        ).all_text_contents()

    def window(self):
        self.picture()
        return [int(n) for n in re.findall(r"\d+", self.page.text_content("#window"))]

    def point(self, plot, x, y):
        self.picture()
        box = self.page.locator(plot).bounding_box()
        return box["x"] + x * box["width"], box["y"] + y * box["height"]

    def test_wheel_and_drag_move_the_window(self):
        page = self.open_list(FOUR + "".join(f"{i},{i},{i + 1},1\n" for i in range(99)))
        self.shows("#window", "0 to 99")
        whole = self.picture()
        page.mouse.move(*self.point("#map", 0.5, 0.5))
        page.mouse.wheel(0, -480)
        expect(page.locator("#window")).not_to_contain_text("0 to 99")
        self.assertNotEqual(self.picture(), whole)
        first, last = self.window()
        self.assertAlmostEqual(last - first, 25, delta=1)
        page.mouse.down()
        page.mouse.move(*self.point("#map", 0.99, 0.5))
        page.mouse.up()
        self.assertAlmostEqual(self.window()[0], first - 13, delta=2)
        page.click("#reset")
        self.assertEqual(self.picture(), whole)

    def test_keys_zoom_pan_and_move_the_mark(self):
        page = self.open_list(HEADER + "".join(f"{i},{i},64,64\n" for i in range(64)))
        self.shows("#moment", "Peak: 4.00 KiB at time 63")
        for key, window in (("+", "31 to 63"), ("ArrowLeft", "25 to 57")):
            page.press("#map", key)
            self.shows("#window", window)
        before = self.picture()
        page.press("#map", "]")
        self.assertNotEqual(self.picture(), before)
        page.press("#curve", ",")
        self.shows("#moment", "Live: 3.94 KiB at time 62")

    def test_hover_and_click_name_a_buffer(self):
        page = self.open_list(f"{HEADER}early,0,1,4096\nlate,1,2,4096\n")
        page.mouse.move(*self.point("#map", 0.3, 0.5))
        self.shows("#tooltip", "early")
        page.mouse.click(*self.point("#map", 0.8, 0.5))
        self.shows("#details h2", "late")
        self.shows("[aria-selected=true]", "late")

    def test_search_filters_the_table_and_fades_the_map(self):
        page = self.open_list(FOUR)
        whole = self.picture()
        page.keyboard.type("/KEY")
        self.shows("#count", "2 of 4 buffers")
        self.assertEqual(self.column(), ["key10", "key9"])
        self.assertNotEqual(self.picture(), whole)
        page.keyboard.press("Enter")
        self.shows("#details h2", "key10")
        page.fill("#search", "(.*")
        self.assertEqual(self.column(), [])

    def test_columns_sort_both_ways(self):
        page = self.open_list(FOUR)
        self.assertEqual(self.column(), ["query", "key10", "key9", "out"])
        page.click("#head >> text=Size")
        self.assertEqual(self.column(), ["out", "key9", "key10", "query"])
        page.press("#head >> text=Buffer", "Enter")
        self.assertEqual(self.column(), ["key9", "key10", "out", "query"])
        self.shows("[aria-sort=ascending]", "Buffer")

    def test_hostile_names_stay_text(self):
        (self.tmp / "m.onnx").write_bytes(hostile_model())
        page = self.open("inspect", "m.onnx", "--as-given")
        self.assertLessEqual({*HOSTILE_NAMES, "bad\ufffd\ufffd"}, set(self.column()))
        for name in self.column():
            page.press("#table", "ArrowDown")
            page.press("#map", ".")
            self.assertEqual(page.text_content("#details h2"), name)
        self.assertIsNone(page.evaluate("window.ran"))
        self.assertEqual(page.locator("img, script").count(), 2)

    def test_a_host_s_need_has_a_column_for_each_target(self):
        (self.tmp / "m.tflite").write_bytes(unary("<img src=x>").file())
        page = self.open("inspect", "m.tflite", width=400)
        self.assertLess(page.locator("#needs tr").first.bounding_box()["height"], 30)
        needs = self.report("plan", "m.tflite")["host_needs"]
        cells = page.locator("#needs tr:nth-child(2) td").all_text_contents()
        self.assertEqual(cells[:-1], [f"{need['bytes']:,}" for need in needs])
        self.shows("#messages", "<img src=x>")

    def test_sizes_beyond_doubles_are_exact(self):
        big = 2**57
        page = self.open_list(f"{HEADER}a,0,{big},{big}\nb,-1,{big + 2},{big + 1}\n")
        self.assertEqual(self.column(), ["b", "a"])
        for key in "]" * 60:
            page.press("#map", key)
        page.press("#table", "Home")
        self.shows("#details", f"{big + 1:,} bytes")
        self.shows("#details", f"-1 to {big + 1:,}")
        page.mouse.move(*self.point("#curve", 0.5, 0.5))
        self.shows("#tooltip", f"{2 * big + 1:,} bytes")

    def test_a_long_table_has_few_rows_and_reaches_its_end(self):
        page = self.open_list(random_list(60_000), "--algorithm", "none")
        self.shows("#count", "60,000 buffers")
        page.click("#head >> text=Buffer")
        page.press("#table", "End")
        self.assertLess(len(self.column()), 40)
        self.assertEqual(self.column()[-1], "b59999")

    def test_an_empty_plan(self):
        page = self.open_list(HEADER)
        page.mouse.click(*self.point("#curve", 0.5, 0.5))
        self.shows("#count", "0 buffers")

    def test_pools(self):
        page = self.open_list(FOUR, "--pool", "sram=1000", "--pool", "dram")
        page.select_option("#pool", index=1)
        self.assertEqual(self.column(), ["key9", "out"])
        self.shows("#references", "Arena 1000 B")

    def test_ranks(self):
        models = [FIXTURES / name / "model.pt2" for name in ("swap", "attention")]
        page = self.open("inspect", *models)
        for rank in self.report("inspect", *models)["ranks"]:
            page.select_option("#rank", index=rank["rank"])
            total = page.locator("#figures > :last-child").get_attribute("title")
            self.assertEqual(total, f"{rank['total_bytes']:,} bytes")

    def test_entry_points(self):
        methods = [Method("prefill"), Method("decode")]
        for method, cells in zip(methods, (8, 2), strict=True):
            x = method.input(cells, 0)
            method.outputs = [method.call([x], method.tensor(cells, cells))]
        (self.tmp / "m.pte").write_bytes(program(*methods))
        page = self.open("inspect", "m.pte")
        self.assertEqual(self.column(2), ["128 B"] * 2)
        page.select_option("#entry", "decode")
        self.assertEqual(self.column(2), ["32 B"] * 2)

    def test_profile_draws_the_measured_peak(self):
        self.open("profile", *self.prepare("attention"))
        self.shows("#references", "Measured peak")

    def test_a_group_of_the_breakdown_filters(self):
        page = self.open_list(FOUR)
        page.click("#groups >> text=query")
        self.assertEqual(self.column(), ["query"])
        page.click("#group")
        self.assertEqual(len(self.column()), 4)

    def test_dark_and_narrow(self):
        page = self.open_list(FOUR, width=360, scheme="dark")
        self.assertEqual(page.evaluate("document.documentElement.scrollWidth"), 360)
        expect(page.locator("html")).to_have_css("color-scheme", "dark")
        dark = self.picture()
        page.click("#theme")
        expect(page.locator("html")).to_have_css("color-scheme", "light")
        self.assertNotEqual(self.picture(), dark)
