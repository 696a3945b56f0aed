from .test_store import s3, server

__all__ = ["s3", "server"]


def test_clean_empties_an_ended_sessions_part_of_the_bucket(laptop, s3):
    bucket = s3.create_bucket(Bucket="cleaned")
    bucket.put_object(Key="runs/not-ours", Body=b"x")
    laptop.attached("local --store s3://cleaned/runs").run("x = bytes(range(256)) * 4000\n%gpu down")
    laptop.cli("hub", "stop")
    assert "s3://cleaned/runs" in laptop.cli("clean", "--dry-run").stdout
    assert "Not freed" in laptop.cli("clean", "--yes", AWS_ACCESS_KEY_ID="", AWS_SECRET_ACCESS_KEY="").stderr
    assert laptop.json("checkpoints") and len(list(bucket.objects.all())) > 1
    laptop.cli("clean", "--yes")
    assert [one.key for one in bucket.objects.all()] == ["runs/not-ours"] and not laptop.json("checkpoints")
