"""Makes tables and figures from finished runs.

  python -m launch.report runs/sweep --output_dir=report

It reads every results.json in or below the folders that it is given.
"""

from __future__ import annotations

from collections.abc import Sequence

from absl import app, flags

from launch import console

_OUTPUT = flags.DEFINE_string("output_dir", "report", "Receives report.md, CSV files and figures.")
_DEBUG = flags.DEFINE_boolean("debug", False, "Shows tracebacks.")


def main(argv: Sequence[str]) -> None:
    with console.plain_errors(_DEBUG.value):
        if len(argv) < 2:
            raise ValueError("Pass the folders of runs, as in: python -m launch.report runs")
        console.import_keras(_DEBUG.value)
        from gpm_tf.benchmarks import local_path
        from gpm_tf.core.files import atomic
        from gpm_tf.reports import document, groups

        folder = local_path("--output_dir", _OUTPUT.value)
        files = document.files(groups.find(argv[1:]))
        folder.mkdir(parents=True, exist_ok=True)
        for name, content in files.items():
            with atomic(folder / name) as file:
                file.write(content)
        lines = files[document.PAGE].decode().splitlines()
        print("\n".join(line for line in lines if line.startswith(("|", "## "))))
        print(
            f"\nWrote {folder / document.PAGE}, and {len(files) - 1} tables and figures beside it."
        )


if __name__ == "__main__":
    app.run(main)
