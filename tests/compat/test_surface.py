from tests.release.test_surface import OF_COMPAT, PROMISED, command_line


def test_the_predecessors_commands_and_flags_are_still_there():
    promised = set(filter(OF_COMPAT.match, PROMISED.read_text().splitlines()))

    assert "onward run --exp-name VALUE" in promised
    assert sorted(promised - set(command_line())) == []
