"""The `wardfed` command as a container runs it: a node's starts are counted."""

import sys

from wardfed_deploy import cli
from wardfed_deploy.containers import restarts, services

if __name__ == "__main__":
    is_node = bool(sys.argv[1:]) and sys.argv[1] in services.COMMANDS.values()
    restarts.mark_used(restarts.FOLDER, is_node)
    cli.main(around=restarts.counted(restarts.FOLDER) if is_node else None)
