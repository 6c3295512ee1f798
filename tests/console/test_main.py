from tests.console.cloud import vmplan


def test_the_help_gives_each_commands_summary_whole():
    commands = " ".join(vmplan("--help").output.partition("Commands:")[2].split())
    assert "undrain Put a host back in service, and call off its unsent moves." in commands
    assert "..." not in commands
