from provisioners import records


def test_a_write_that_fails_is_no_error_and_leaves_no_draft(tmp_path):
    (tmp_path / "taken").mkdir()
    records.write(tmp_path / "taken", 1)
    assert records.read(tmp_path / "taken") is None
    assert [path.name for path in tmp_path.iterdir()] == ["taken"]
