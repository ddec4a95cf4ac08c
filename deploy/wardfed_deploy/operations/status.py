"""`wardfed status`: the tree below a server, as that server sees it."""

from datetime import timedelta

from rich.text import Text
from rich.tree import Tree

from wardfed_common.crypto.identity import Role
from wardfed_common.crypto.kit import Kit
from wardfed_common.link.dial import Route, route_up
from wardfed_common.logs import printable
from wardfed_common.names import listed
from wardfed_common.wire_pb2 import Status, View

_STATES = {
    Status.PRESENT: "connected",
    Status.GONE: "not connected",
    Status.WAITING: "connected, and waits",
    Status.REFUSED: "refused",
    Status.FAILED: "stopped",
    Status.LEFT: "declined or left",
    Status.DONE: "done",
}


def fetch_view(kit: Kit, connect: str | None) -> View:
    """A server's kit asks that server, and a hospital's asks its parent."""
    if kit.identity.role == Role.HOSPITAL:
        route = route_up(kit, connect)
    else:
        route = Route(kit, kit.name, connect or str(kit.description.address))
    return View.FromString(route.call("Status", b""))


def draw(view: View) -> Tree:
    waiting = f"; waiting for {listed(view.waiting_for)}" if view.waiting_for else ""
    title = f"{view.server}: {view.study or 'no study'}, {view.doing}{waiting}"
    lines = [printable(title)]
    if view.outage.server:
        away = timedelta(seconds=round(view.outage.seconds))
        lines.append(printable(f"{view.outage.server} has been out of reach for {away}"))
    root = Tree(Text("\n".join(lines)))
    branches = {view.server: root}
    for each in sorted(view.statuses, key=lambda status: (*status.route, status.name)):
        text = f"{each.name}: {_STATES.get(each.state, 'unknown')}"
        text += f" ({each.reason})" if each.reason else ""
        text += ", being waited for" if each.name in view.waiting_for else ""
        parent = branches.get(each.route[-1], root) if each.route else root
        branches[each.name] = parent.add(Text(printable(text)))
    for name in sorted(set(view.waiting_for) - branches.keys()):
        root.add(Text(printable(f"{name}: never connected, being waited for")))
    return root
