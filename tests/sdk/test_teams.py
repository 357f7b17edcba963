"""Accounts, keys, organizations and webhooks, as somebody other than the operator."""

from datetime import UTC, datetime

import pytest
from boat_sdk import (
    ActiveOrgUpdateRequest,
    CreateSandboxRequest,
    CreateScopedApiKeyRequest,
    DataRetentionUpdateRequest,
    ForkRequest,
    UpdateOrganizationRequest,
    WebhookCreateRequest,
    WebhookUpdateRequest,
)

from support import eventually, refused, run, stop, unique


def test_an_account_is_unlimited_and_keeps_its_data(person):
    ada = person()
    assert ada.me().user.email == "person@example.com"
    limits = ada.limits()
    assert (limits.can_start, limits.unlimited, limits.active_sandboxes, limits.billing_status) == (
        True,
        True,
        0,
        "active",
    )
    assert ada.get_data_retention().enabled is False


def test_an_account_chooses_to_keep_nothing(person, client, box_of):
    ada = person()
    sandbox = box_of(ada)
    lesser = client(ada.create_scoped_api_key(CreateScopedApiKeyRequest(actions=["account.admin"])).secret)
    with refused(403, "forbidden", "everything"):
        lesser.update_data_retention(DataRetentionUpdateRequest(snapshots_off=True))
    with refused(400, "confirmation_required"):
        ada.update_data_retention(DataRetentionUpdateRequest(enabled=True))

    assert ada.update_data_retention(DataRetentionUpdateRequest(snapshots_off=True, monitoring_off=True)).snapshots_off
    with refused(409, "snapshots_off_for_account"):
        ada.create(create_sandbox_request=CreateSandboxRequest())
    with refused(409, "monitoring_off_for_account"):
        ada.fork(sandbox, fork_request=ForkRequest(monitoring=True))
    fork = ada.fork(sandbox).sandbox
    assert (fork.snapshots, fork.monitoring) == (False, False)

    request = DataRetentionUpdateRequest(enabled=True, confirmation="delete archived sandbox data")
    assert ada.update_data_retention(request).queued_sandboxes == 0
    policy = ada.get_data_retention()
    assert policy.enabled and policy.enabled_at and policy.monitoring_off
    stop(ada, sandbox)
    eventually(lambda: ada.get(sandbox).sandbox.data_expired_at)
    assert ada.list_sandbox_snapshots(sandbox).snapshots == []


def test_a_key_is_made_used_rotated_and_revoked(person, client):
    ada = person()
    made = ada.create_scoped_api_key(CreateScopedApiKeyRequest(actions=["account.read"]))
    key = made.api_key
    assert made.secret.startswith(key.key_prefix) and made.secret.endswith(key.key_last_four)
    assert round((key.expires_at - key.created_at).total_seconds() / 86400) == 30
    assert ada.api_key_usage(key.id).usage.requests == 0

    narrow = client(made.secret)
    assert narrow.api_keys().api_keys == []
    with refused(403, "forbidden", "sandbox.read"):
        narrow.sandboxes()
    assert ada.api_key_usage(key.id).usage.requests == 2
    assert ada.api_keys().catalog.presets["admin"] == ["*"]

    rotated = client(ada.rotate_api_key(key.id).secret)
    with refused(401, "unauthorized"):
        narrow.limits()
    assert rotated.limits().can_start
    assert key.id not in [left.id for left in ada.revoke_api_key(key.id).api_keys]
    with refused(401, "unauthorized"):
        rotated.limits()


def test_webhooks_are_managed(person):
    """The account has no sandbox, so nothing is sent."""
    ada = person()
    made = ada.create_webhook(WebhookCreateRequest(url="https://localhost:1/a", events=["sandbox.ready"]))
    hook = made.webhook.id
    with refused(409, "webhook_url_taken"):
        ada.create_webhook(WebhookCreateRequest(url="https://localhost:1/a", events=["sandbox.error"]))
    with refused(400, "invalid_webhook_url"):
        ada.update_webhook(hook, WebhookUpdateRequest(url="http://localhost:1/a"))
    ada.update_webhook(hook, WebhookUpdateRequest(name="deploys", events=["sandbox.error"]))
    found = ada.get_webhook(hook).webhook
    assert (found.name, found.url, found.events) == ("deploys", "https://localhost:1/a", ["sandbox.error"])
    assert ada.rotate_webhook_signing_secret(hook).secret != made.secret
    assert [each.id for each in ada.list_webhooks().webhooks] == [hook]
    assert ada.delete_webhook(hook).id == hook
    assert ada.list_webhooks().webhooks == []


def test_an_organization_pays_for_a_sandbox_and_shares_it(person, slipway, api, seed):
    ada, bob, name = person(), person(), unique("org")
    org = slipway("org", "create", name, "--owner", ada.me().user.login)
    slipway("org", "add", org, bob.me().user.login)
    slipway("org", "wallet", org, "--balance", "5")
    listed = ada.list_organizations()
    assert not listed.active_wallet_chosen
    assert [(each.type, each.member_count, each.active) for each in listed.orgs] == [
        ("personal", 1, True),
        ("org", 2, False),
    ]
    assert ada.update_organization(name, UpdateOrganizationRequest(new_sandboxes_private=True)).new_sandboxes_private
    assert bob.set_active_organization(ActiveOrgUpdateRequest(org=name)).active.id == org
    assert (bob.limits().team_role, ada.limits(x_boat_org=name).wallet.balance_dollars) == ("member", 5)

    code = api.create_snapshot_share(seed).share_code
    with refused(400, "not_org_sandbox"):
        ada.create(create_sandbox_request=CreateSandboxRequest(var_from=code, type=None, visibility="shared"))
    made = ada.create(create_sandbox_request=CreateSandboxRequest(var_from=code, type=None, org=name)).sandbox
    assert (made.team.name, made.visibility, made.access) == (name, "private", "owner")
    with refused(403, "forbidden", "private"):
        run(bob, made.id, "true")
    assert ada.share(made.id).sandbox.visibility == "shared"
    run(bob, made.id, "sleep 3")
    assert ada.unshare(made.id).sandbox.visibility == "private"
    eventually(lambda: ada.usage(made.id).running)
    stop(bob, made.id)

    usage = ada.usage(made.id)
    assert (usage.billing_multiplier, usage.running) == (0.5, False) and usage.seconds >= 1
    assert usage.dollars == pytest.approx(usage.seconds / usage.seconds_per_dollar)
    assert ada.usage(made.id, since=datetime.now(UTC).isoformat()).seconds == 0
    assert bob.limits().wallet.balance_dollars == pytest.approx(5 - usage.dollars, abs=1e-5)
    assert [each.cost.seconds for each in bob.sandboxes(include="cost").sandboxes] == [usage.seconds]
    ada.delete_sandbox(made.id, made.id)
    assert bob.sandboxes(include="deletedCost").deleted_cost.seconds == usage.seconds
    slipway("org", "rm", org, "--yes")
