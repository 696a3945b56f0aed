from tests.checkpoint.round_trip import revive
from tests.compatibility.test_formats import each_release, stored_checkpoint


@each_release
def test_tensors_that_a_release_stored_train_on(release, tmp_path):
    got, failed = revive(*stored_checkpoint(release / "tensors", tmp_path))
    assert failed == {}
    got["optimizer"].step()  # with the gradient and the momentum that were saved
    assert got["model"].weight.tolist() == [[-0.25, -0.25]]
    got["tail"].zero_()
    assert (got["halves"].tolist(), str(got["halves"].dtype)) == ([0, 1, 0, 0], "torch.bfloat16")
