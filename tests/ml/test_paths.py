import pytest

from .conftest import QUIET


@pytest.mark.slow
def test_a_streaming_dataset_over_a_file_of_the_project_reads_on_the_next_box(laptop, host):
    (laptop.folder / "rows.csv").write_text("a\n1\n2\n")
    kernel = laptop.attached(host.target)
    kernel.run(f"import os; os.environ.update({QUIET}); import datasets")
    kernel.run("rows = datasets.load_dataset('csv', data_files='rows.csv', streaming=True)['train']")
    first = laptop.box_folder()
    kernel.run("%gpu down")
    host.wipe()
    kernel.run("%gpu attach --resume")
    assert kernel.value("[row['a'] for row in rows]") == [1, 2] and laptop.box_folder() != first
