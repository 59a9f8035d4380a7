# Fails a pull request that makes a model need more memory, and says why in the
# job's summary. Copy it to .github/workflows/memory.yml. It expects:
#
#   third_party/memplan   memplan, as a git submodule
#   model.py              writes the export to the path that it is given
#   requirements.txt      what model.py needs
#   memory.json           from `memplan check model.pt2 --baseline memory.json --update`
name: Memory

on: pull_request

permissions:
  contents: read

jobs:
  memory:
    runs-on: ubuntu-24.04
    steps:
      - uses: actions/checkout@v4
        with:
          submodules: true

      - uses: actions/cache@v4
        with:
          path: ~/.cache/ccache
          key: memplan-${{ runner.os }}-${{ hashFiles('third_party/memplan/**') }}
          restore-keys: memplan-${{ runner.os }}-

      - name: Build memplan
        run: |
          third_party/memplan/scripts/build -DMEMPLAN_TESTS=OFF -DMEMPLAN_CUDA=OFF memplan
          echo "$PWD/third_party/memplan/build/bin" >> "$GITHUB_PATH"

      - uses: actions/setup-python@v5
        with:
          python-version: "3.12"
          cache: pip

      - name: Export the model
        run: |
          pip install -r requirements.txt
          python model.py model.pt2

      - name: Check its memory
        run: |
          memplan check model.pt2 --baseline memory.json --tolerance 1% \
            --markdown memory.md --junit memory.xml

      - name: Write the summary
        if: ${{ !cancelled() }}
        run: |
          if [ -f memory.md ]; then
            cat memory.md
          else
            echo "Memory was not checked; see the log."
          fi >> "$GITHUB_STEP_SUMMARY"

      - uses: actions/upload-artifact@v4
        if: ${{ !cancelled() }}
        with:
          name: memory
          path: |
            memory.md
            memory.xml
          if-no-files-found: ignore
