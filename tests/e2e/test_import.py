from spendbus.simulator.agents import Team
from tests.support.commands import spendbus_json


def test_importing_the_log_of_a_metered_run_counts_nothing_twice(world):
    world.script(Team(2, root_calls=2, subagent_calls=2))
    world.run()
    logs = world.home / (".claude/projects" if world.runtime == "claude" else ".local/share/opencode")
    imported = spendbus_json("import", logs)
    assert (imported["events"], imported["already_there"]) == (0, 1)
