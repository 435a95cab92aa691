import shutil

from tests.support.batches import row


def test_rows_that_name_the_model_still_run_after_its_folder_moved(job, tmp_path):
    original = job.model
    lines = [row(name, model=original, prompt=name, max_tokens=1) for name in "abc"]
    assert job.run("\n".join(lines)) == 0
    job.output.write_bytes(job.output.read_bytes().splitlines(keepends=True)[0])

    job.model = str(shutil.copytree(original, tmp_path / "moved"))
    assert job.run() == 0
    assert "3 succeeded" in job.out and "(1 were done" in job.out
    assert [result["response"]["body"]["model"] for result in job.results()] == [original] * 3
