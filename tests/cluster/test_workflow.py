from e2e.cluster.availability import fail_or_skip_if_unavailable
from e2e.cluster.host import REPOSITORY, run
from e2e.cluster.tools import tool


def test_the_github_workflows_pass_actionlint():
    with fail_or_skip_if_unavailable():
        actionlint = tool("actionlint")
    workflows = list((REPOSITORY / ".github" / "workflows").glob("*.yaml"))

    result = run([actionlint, *workflows], check=False)

    assert workflows
    assert result.returncode == 0, result.stdout + result.stderr
