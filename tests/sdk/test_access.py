import os
import subprocess
from urllib.parse import urlsplit

from boat_sdk import (
    CreateSandboxRequest,
    HostPortRequest,
    NetworkPolicyRequest,
    UpdateSandboxRequest,
)

from support import command, eventually, refused, unique

# The minimal image has no server but what Perl can be made into.
SERVER = r"""perl -MIO::Socket::INET -e '$s = IO::Socket::INET->new(LocalPort => 8000, Listen => 5);
while ($c = $s->accept) { 1 while <$c> =~ /\S/; print $c "HTTP/1.0 200 OK\r\n\r\nhello"; close $c }'"""


def visit(url):
    parts = urlsplit(url)
    authority = os.path.join(os.environ["SLIPWAY_HOME"], "authority-slipway.localhost.pem")
    line = ["curl", "-s", "--noproxy", "*", "--resolve", f"{parts.netloc}:127.0.0.1", "--cacert", authority]
    return subprocess.run([*line, "-w", " %{http_code}", url], capture_output=True, text=True, check=True).stdout


def test_a_hosted_port_is_served_under_the_subdomain(api, box, new_box):
    command(api, box, SERVER, detached=True)
    private = api.host_port(box, HostPortRequest(port=8000))
    assert private.is_protected and private.url.startswith(f"https://{api.get(box).sandbox.subdomain}-8000.")
    eventually(lambda: visit(private.url) == "hello 200")
    assert visit(private.url.partition("?")[0]).endswith("401")

    name = unique("site")
    assert api.update(box, UpdateSandboxRequest(subdomain=name)).sandbox.subdomain == name
    public = api.host_port(box, HostPortRequest(port=8000, public=True))
    assert public.url.startswith(f"https://{name}-8000.") and visit(public.url) == "hello 200"

    other = new_box(hosted_ports=[HostPortRequest(port=80)])
    for taken in (name, box.replace("_", "-")):
        with refused(409, "subdomain_taken"):
            api.update(other, UpdateSandboxRequest(subdomain=taken))
    api.update(box, UpdateSandboxRequest(subdomain=unique("moved")))
    assert visit(public.url).endswith("404")
    api.update(other, UpdateSandboxRequest(subdomain=name))


def test_the_network_policy_is_set_and_what_cannot_be_enforced_is_refused(api, seed, keep):
    request = CreateSandboxRequest(var_from=seed, type=None, network=NetworkPolicyRequest(mode="deny"))
    sandbox = keep(api.create(create_sandbox_request=request).sandbox.id)
    assert api.get_network_policy(sandbox).network.mode == "deny"
    api.set_network_policy(sandbox, NetworkPolicyRequest(mode="allow", allow=["*.example.test"]))
    network = api.get_network_policy(sandbox, include=["inboundAllow"]).network
    assert (network.allow, network.status, network.inbound_allow) == (["*.example.test"], "enforced", [])
    with refused(400, "invalid_network_policy"):
        api.set_network_policy(sandbox, NetworkPolicyRequest(inbound="boat-only", inbound_allow=["192.0.2.1"]))
    with refused(400, "invalid_query"):
        api.get_network_policy(sandbox, include=["access"])
    assert api.get_caller_address().address is None
