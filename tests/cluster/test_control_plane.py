from contextlib import ExitStack

from e2e.cluster.availability import fail_or_skip_if_unavailable
from e2e.cluster.client import Client
from e2e.cluster.control_plane import control_plane


def test_an_account_token_works_and_is_held_to_rbac_until_the_block_ends(tmp_path):
    with ExitStack() as stack:
        with fail_or_skip_if_unavailable():
            admin = stack.enter_context(control_plane(tmp_path))
        admin.kubectl("create", "serviceaccount", "reader")
        token = admin.kubectl("create", "token", "reader").stdout.strip()
        reader = Client(tmp_path / "reader")
        reader.kubeconfig.write_text(admin.kubeconfig.read_text())
        reader.kubectl("config", "set-credentials", "reader", f"--token={token}")
        reader.kubectl("config", "set-context", "--current", "--user=reader")

        refusal = reader.kubectl("get", "secrets", check=False).stderr

    assert 'User "system:serviceaccount:default:reader" cannot list' in refusal
    assert not admin.answers()
